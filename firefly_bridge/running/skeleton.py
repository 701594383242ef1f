"""transformers' model and tokenizer for a release, with no weights in it."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from orcasaq.documents import json_bytes, without_keys, write_atomically
from orcasaq.errors import OrcaError
from orcasaq.planning.layout import Layout
from orcasaq.source.checkpoint import CONFIG, Checkpoint
from orcasaq.source.side_files import read_side_files

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
FLOAT32_LAYER_BYTES = 4 << 30


def pick_device(name: str) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device("cuda" if available["cuda"] else "cpu")
    kind, _, number = name.partition(":")
    if not available.get(kind) or (number and not (number.isdigit() and int(number) < torch.cuda.device_count())):
        raise OrcaError(f"device {name} is not available; use auto or {' or '.join(filter(available.get, available))}")
    return torch.device(name)


def pick_dtype(name: str, layout: Layout) -> torch.dtype:
    """float32 where a layer fits: BF16's own noise is as large as the effect of one quantized unit."""
    if name == "auto":
        return torch.float32 if 4 * largest_layer(layout) <= FLOAT32_LAYER_BYTES else torch.bfloat16
    if _SHORT_NAMES.get(name, name) not in DTYPES:
        raise OrcaError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name}")
    return DTYPES[_SHORT_NAMES.get(name, name)]


def largest_layer(layout: Layout) -> int:
    weights: dict[int, int] = {}
    for tensor in layout.tensors:
        if tensor.layer is not None:
            weights[tensor.layer] = weights.get(tensor.layer, 0) + tensor.size
    return max(weights.values(), default=0)


def hollow_model(source: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    config = _config(source)
    multimodal = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"):
            model = auto.from_config(config, dtype=dtype, trust_remote_code=False).eval().requires_grad_(False)
    except Exception as error:
        raise OrcaError(f"transformers can't build {source.store.name} from its config.json: {error}") from error
    decoder = model.get_decoder()
    if not hasattr(decoder, "layers"):
        raise OrcaError(f"transformers' {config.model_type} has no list of decoder layers to stream")
    for module in decoder.modules():  # Rotary tables and the like are computed, not stored.
        if computed := [name for name in module._non_persistent_buffers_set if module._buffers[name] is not None]:
            for name in computed:
                module._buffers[name] = torch.empty_like(module._buffers[name], device=device)
            decoder._init_weights(module)
    return model


def load_tokenizer(source: Checkpoint) -> Any:
    files = read_side_files(source)
    if not any(name.startswith(("tokenizer.", "vocab", "tekken")) or name.endswith(".model") for name in files):
        raise OrcaError(f"{source.store.name} has no tokenizer files, and measuring needs them")
    with tempfile.TemporaryDirectory() as folder:
        for name, data in (files | {CONFIG: json_bytes(source.config)}).items():
            write_atomically(Path(folder, name), data)
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, config=_config(source), trust_remote_code=False)
        except Exception as error:
            raise OrcaError(f"transformers can't load the tokenizer of {source.store.name}: {error}") from error


def _config(source: Checkpoint) -> Any:
    settings = without_keys(source.config, "quantization_config", "auto_map")
    # Some releases, such as Kimi-K2, give a known architecture a new model_type.
    by_class = {name: kind for kind, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
    kinds = [settings.pop("model_type"), *map(by_class.get, settings.get("architectures") or ())]
    kind = next((kind for kind in kinds if kind and kind in transformers.CONFIG_MAPPING), None)
    if kind is None:
        raise OrcaError(f"transformers {transformers.__version__} has no {kinds[0]}, so this model can't be measured")
    try:
        with tempfile.TemporaryDirectory() as folder:  # Only this route decodes transformers' tagged infinities.
            Path(folder, CONFIG).write_bytes(json_bytes(settings | {"model_type": kind}))
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise OrcaError(f"transformers rejects the config.json of {source.store.name}: {error}") from error

"""transformers' model and tokenizer for a release, with no weights in it, and the device and type that it runs in."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from orcasaq.documents import json_bytes, without_keys, write_atomically
from orcasaq.errors import OrcaError
from orcasaq.source.checkpoint import CONFIG, Checkpoint
from orcasaq.source.side_files import has_tokenizer, read_side_files

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def silence_torchao() -> None:
    """Call this before importing torchao, or transformers' model code, which imports it.

    On import, torchao reports each CUDA library that it can't load, and torch reports torchao's deprecations.
    """
    logging.getLogger("torchao").addFilter(_is_error)
    logging.getLogger("torch.utils._pytree").addFilter(_is_error)


def pick_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kinds = _available_device_kinds()
    kind, _, number = name.partition(":")
    number_exists = not number or (number.isdigit() and int(number) < torch.cuda.device_count())
    if kind not in kinds or not number_exists:
        raise OrcaError(f"device {name} is not available; use auto or {' or '.join(kinds)}")
    return torch.device(name)


def pick_dtype(name: str) -> torch.dtype:
    """float32 at any size: BF16's own noise is as large as the effect of one quantized unit."""
    if name == "auto":
        return torch.float32
    full_name = _SHORT_NAMES.get(name, name)
    if full_name not in DTYPES:
        raise OrcaError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name}")
    return DTYPES[full_name]


def hollow_model(source: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """Its parameters are on the `meta` device, where they have a shape and take no memory."""
    silence_torchao()
    config = _config(source)
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        auto_class = transformers.AutoModelForImageTextToText
    elif config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        auto_class = transformers.AutoModelForCausalLM
    else:
        raise OrcaError(f"transformers has no language model for {config.model_type}, so this one can't be measured")
    try:
        with torch.device("meta"):
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
            model.eval()
            model.requires_grad_(False)
    except Exception as error:
        raise OrcaError(f"transformers can't build {source.store.name} from its config.json: {error}") from error
    _compute_buffers(decoder_of(language_model_of(model)), device)
    return model


def language_model_of(model: Any) -> Any:
    """What turns tokens into logits. Some multimodal models wrap a whole one."""
    inner = model.get_decoder()
    return inner if inner.get_output_embeddings() is not None else model


def decoder_of(model: Any) -> Any:
    decoder = model.get_decoder()
    return model.model if decoder is model else decoder  # Llama 4 doesn't find its own.


def layers_of(model: Any) -> list[Any]:
    """A language model's decoder layers."""
    decoder = decoder_of(model)
    for name in ("layers", "blocks"):
        if hasattr(decoder, name):
            return list(getattr(decoder, name))
    raise OrcaError(f"transformers' {model.config.model_type} has no list of decoder layers to stream")


def order_of_layers(model: Any) -> list[int]:
    """Their numbers, as they are run. A looped Inkling goes through some several times."""
    numbers = list(range(len(layers_of(model))))
    config = decoder_of(model).config
    if not is_looped(model):
        return numbers
    start = config.loop_layer_index_start
    end = config.loop_layer_index_end
    return numbers[:start] + numbers[start:end] * config.loop_num_passes + numbers[end:]


def is_looped(model: Any) -> bool:
    """Such a model also draws on the outputs of all earlier layers."""
    return hasattr(decoder_of(model).config, "loop_num_passes")


def load_tokenizer(source: Checkpoint) -> Any:
    silence_torchao()
    files = read_side_files(source)
    if not has_tokenizer(files):
        raise OrcaError(f"{source.store.name} has no tokenizer files, and measuring needs them")
    files[CONFIG] = json_bytes(source.config)
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            write_atomically(Path(folder, name), data)
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, config=_config(source), trust_remote_code=False)
        except Exception as error:
            raise OrcaError(f"transformers can't load the tokenizer of {source.store.name}: {error}") from error


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _available_device_kinds() -> list[str]:
    kinds = []
    if torch.cuda.is_available():
        kinds.append("cuda")
    if torch.backends.mps.is_available():
        kinds.append("mps")
    kinds.append("cpu")
    return kinds


def _compute_buffers(decoder: Any, device: torch.device) -> None:
    """Rotary tables and the like are computed, not stored."""
    for module in decoder.modules():
        names = [name for name in module._non_persistent_buffers_set if module._buffers[name] is not None]
        for name in names:
            module._buffers[name] = torch.empty_like(module._buffers[name], device=device)
        if names:
            decoder._init_weights(module)


def _config(source: Checkpoint) -> Any:
    settings = without_keys(source.config, "quantization_config", "auto_map")
    settings["model_type"] = _known_model_type(settings)
    try:
        with tempfile.TemporaryDirectory() as folder:  # Only this route decodes transformers' tagged infinities.
            Path(folder, CONFIG).write_bytes(json_bytes(settings))
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise OrcaError(f"transformers rejects the config.json of {source.store.name}: {error}") from error


def _known_model_type(settings: dict[str, Any]) -> str:
    """Some releases, such as Kimi-K2, give a known architecture a new model_type."""
    declared = settings["model_type"]
    if declared in transformers.CONFIG_MAPPING:
        return declared
    type_of_class = {name: kind for kind, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()}
    for class_name in settings.get("architectures") or ():
        model_type = type_of_class.get(class_name)
        if model_type and model_type in transformers.CONFIG_MAPPING:
            return model_type
    raise OrcaError(f"transformers {transformers.__version__} has no {declared}, so this model can't be measured")

"""Loading a folder in mlx-lm or mlx-vlm, and reading back what the runtime made of it."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import mlx_vlm.utils
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from ..encode_packed import NVFP4_RANGE

RUNTIMES = ("mlx-lm", "mlx-vlm")
TOKEN_IDS = (np.arange(1, 25) * 37 % 251 + 1)[None]
EXPERTS = 12  # In every replica. More than ten, so that ordering experts as text shows.

Arrays = dict[str, np.ndarray]

# mlx-vlm joins these in Mistral Large 4, but only while they are float.
_JOINED_IF_FLOAT = {"gate_up_proj": ("w1", "w3"), "wk_weights_proj": ("wk", "weights_proj")}


@dataclass(frozen=True)
class Held:
    """A model's tensors, dequantized, and the MLX mode of each that was quantized."""

    values: Arrays
    modes: dict[str, str]


class Loaded:
    """A folder in a runtime, computing in float32."""

    def __init__(self, folder: Path, runtime: str) -> None:
        if runtime == "mlx-lm":
            self._model = self._language_model = mlx_lm.utils.load_model(folder)[0]
        else:
            self._model = mlx_vlm.utils.load_model(folder)
            self._language_model = self._model.language_model
        self._model.set_dtype(mx.float32)

    def logits(self) -> np.ndarray:
        model = self._language_model
        options = {"cache": model.make_cache()} if hasattr(model, "make_cache") else {}
        output = model(mx.array(TOKEN_IDS), **options)
        return _to_numpy(getattr(output, "logits", output))

    def held(self) -> Held:
        self._bring_tables_into_memory()
        arrays = dict(tree_flatten(self._model.parameters()))
        modes = {}
        for path, module in self._model.named_modules():
            if "scales" in module and hasattr(module, "bits"):
                arrays[f"{path}.weight"] = _dequantized(module)
                modes[f"{path}.weight"] = module.mode
        held = Held({name: _to_numpy(value) for name, value in arrays.items()}, modes)
        _fold_expert_scales(held.values)
        if "mistral_large4" in type(self._model).__module__:
            _join_siblings(held)
        return held

    def replace(self, values: Arrays) -> None:
        self._bring_tables_into_memory()
        names = [name for name, _ in tree_flatten(self._model.parameters())]
        self._model.load_weights([(name, mx.array(values[name])) for name in names])

    def _bring_tables_into_memory(self) -> None:
        """mlx-vlm reads n-gram tables from the file, and hides them from the model's parameters."""
        tables = []
        for path, module in self._model.named_modules():
            if hasattr(module, "_source_embedding"):
                tables.append((path, module._source_embedding))
            elif hasattr(module, "_source_weight"):
                table = nn.Embedding(*module._source_weight.shape)
                table.weight = module._source_weight
                tables.append((path, table))
        if tables:
            self._model.update_modules(tree_unflatten(tables))


def initial_parameters(config: dict[str, Any], runtime: str) -> Arrays:
    """Those of the runtime's model for a config, before anything is loaded."""
    config = copy.deepcopy(config)  # The runtimes edit it.
    mx.random.seed(0)
    if runtime == "mlx-lm":
        model_class, arguments = mlx_lm.utils._get_classes(config)
        model = model_class(arguments.from_dict(config))
    else:
        module = mlx_vlm.utils.get_model_and_args(config)[0]
        settings = module.ModelConfig.from_dict(config)
        settings = mlx_vlm.utils.update_module_configs(settings, module, config, ["text", "vision", "audio"])
        model = module.Model(settings)
    return {name: _to_numpy(value) for name, value in tree_flatten(model.parameters())}


def _dequantized(module: Any) -> Any:
    if type(module).__name__ == "QuantizedEngramEmbedding":  # Its lookup rounds to BF16.
        return module(mx.arange(len(module.weight)))
    grid = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
    weight = mx.dequantize(module.weight, module.scales, module.get("biases"), dtype=mx.float32, **grid)
    if "weight_scale_2" in module:
        return weight * _along_leading_axes(module.weight_scale_2, weight)
    if "weight_global_scale" in module:
        return weight / _along_leading_axes(module.weight_global_scale, weight)
    if "global_scale" in module:  # mlx-lm's, which is the largest magnitude.
        return weight * _along_leading_axes(module.global_scale / NVFP4_RANGE, weight)
    return weight


def _along_leading_axes(scale: Any, weight: Any) -> Any:
    return scale.reshape(tuple(scale.shape) + (1,) * (weight.ndim - scale.ndim))


def _fold_expert_scales(values: Arrays) -> None:
    """Inkling keeps NVFP4's global scales beside its experts. `out_scale` is that of up times that of down."""
    for prefix in [name.removesuffix("gate_scale") for name in values if name.endswith("switch_mlp.gate_scale")]:
        inner = values[f"{prefix}gate_scale"]
        outer = values[f"{prefix}out_scale"] / inner
        for projection, scale in (("gate_proj", inner), ("up_proj", inner), ("down_proj", outer)):
            values[f"{prefix}{projection}.weight"] *= scale[:, None, None]
        values[f"{prefix}gate_scale"] = values[f"{prefix}out_scale"] = np.ones_like(inner)


def _join_siblings(held: Held) -> None:
    for joined, siblings in _JOINED_IF_FLOAT.items():
        ending = f".{siblings[0]}.weight"
        for parent in [name.removesuffix(ending) for name in held.values if name.endswith(ending)]:
            names = [f"{parent}.{sibling}.weight" for sibling in siblings]
            if not all(name in held.values and held.values[name].ndim == 2 for name in names):
                continue
            held.values[f"{parent}.{joined}.weight"] = np.concatenate([held.values[name] for name in names])
            if names[0] in held.modes:
                held.modes[f"{parent}.{joined}.weight"] = held.modes[names[0]]


def _to_numpy(value: Any) -> np.ndarray:
    is_float = mx.issubdtype(value.dtype, mx.floating)
    return np.array(value.astype(mx.float32) if is_float else value)

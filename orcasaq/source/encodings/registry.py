"""Finding the encoding of each of a release's tensors, and refusing by name those that aren't supported.

Tensors decide, not the config: a release may mix encodings, and a fine-tune often keeps its parent's settings.
"""

import re
from typing import NamedTuple

from ...errors import OrcaError
from ...formats.dtypes import FLOATS
from ...formats.safetensors import Stored
from ..checkpoint import Checkpoint
from . import fp4, fp8, integers
from .settings import quantization_settings, weight_schemes
from .weight import Hints, Weight

# Each returns the weights that it recognises among those that are left. FP8 comes last, as NVFP4's scales are FP8.
ENCODINGS = (fp4.find_weights, integers.find_weights, fp8.find_weights)

_METHODS = ("fp8", "mxfp8", "mxfp4", "nvfp4", "fbgemm_fp8", "compressed-tensors", "modelopt")
_UNSUPPORTED_SUFFIXES = {
    ".qweight": "GPTQ or AWQ",
    "_zero_point": "quantized asymmetrically (weight_zero_point)",
    "_g_idx": "quantized in reordered groups (weight_g_idx)",
    "pre_quant_scale": "quantized with smoothed inputs (pre_quant_scale)",
    ".biases": "already an MLX build",
    ".scales": "already an MLX build",
}
_SUPPORTED = "OrcaSAQ converts float, FP8, MXFP8, MXFP4, NVFP4 and symmetric INT4 and INT8 releases"
_LEFTOVER = re.compile(
    r"(\.|_proj_|_weight_)(input|activation|output)(_global)?_(scale(_ub|_inv)?|amax|zero_point)$"
    r"|(attn|attention)\.(k|v|kv|q|prob)_(scale|zero_point)$|_proj\.[kv]_scale$|\.(weight|original)_shape$|\.qscale_act$"
)


class Contents(NamedTuple):
    weights: dict[str, Weight]
    leftovers: list[str]  # Scales of activations and of the KV cache, and recorded shapes. MLX has no use for them.


def read_weights(source: Checkpoint, hints: Hints) -> Contents:
    _refuse_unsupported_method(source)
    unclaimed = dict(source.tensors)
    weights: dict[str, Weight] = {}
    for find_weights in ENCODINGS:
        for weight in find_weights(source, unclaimed, hints):
            weights[weight.name] = weight
            for part in (weight.stored, *(weight.scales.tensors if weight.scales else ())):
                unclaimed.pop(part.name, None)
    settings = quantization_settings(source)
    was_quantized = bool(weights or settings)
    schemes = weight_schemes(settings)
    is_symmetric = bool(schemes) and all(scheme.get("symmetric") is True for scheme in schemes)
    leftovers = []
    for name, tensor in unclaimed.items():
        if (was_quantized and _LEFTOVER.search(name)) or (is_symmetric and name.endswith(".weight_zero_point")):
            leftovers.append(name)
        elif name in weights:
            raise OrcaError(f"{tensor} is also in {weights[name].stored}. Delete the file that is out of date")
        else:
            _refuse_unless_plain(source, tensor)
            weights[name] = Weight.plain(tensor)
    return Contents(weights, leftovers)


def _refuse_unsupported_method(source: Checkpoint) -> None:
    settings = quantization_settings(source)
    if all(tensor.dtype in FLOATS or len(tensor.shape) < 2 for tensor in source.tensors.values()):
        settings = {"transform_config": settings.get("transform_config")}  # The rest is left from before decoding.
    method = str(settings.get("quant_method") or "fp8").lower()
    if method not in _METHODS:
        found = method.upper()
    elif "fnuz" in str(settings.get("fmt")):
        found = f"FP8 in the {settings['fmt']} variant"
    elif settings.get("transform_config"):
        found = "quantized after rotations (transform_config)"
    elif any(scheme.get("symmetric") is False for scheme in weight_schemes(settings)):
        found = _UNSUPPORTED_SUFFIXES["_zero_point"]
    else:
        return
    raise OrcaError(f"{source.store.name} is {found}. {_SUPPORTED}")


def _refuse_unless_plain(source: Checkpoint, tensor: Stored) -> None:
    name = tensor.name
    if name.endswith(tuple(_UNSUPPORTED_SUFFIXES)):
        found = next(found for suffix, found in _UNSUPPORTED_SUFFIXES.items() if name.endswith(suffix))
        raise OrcaError(f"{tensor} shows that the source is {found}. {_SUPPORTED}")
    if name.endswith(("weight", "_proj", "_packed", "_blocks")) and tensor.dtype not in FLOATS:
        mlx_scales = source.tensors.get(name.removesuffix("weight") + "scales")
        if mlx_scales:
            _refuse_unless_plain(source, mlx_scales)
        raise OrcaError(f"{tensor} is {tensor.dtype} {list(tensor.shape)}, and has no scales that fit. {_SUPPORTED}")
    if name.endswith(("_scale_inv", ".weight_scale", ".weight_scale_2")):
        weight_name = name.rpartition("_scale")[0]
        scaled = source.tensors.get(weight_name) or source.tensors.get(f"{weight_name}_packed")
        if scaled is None:
            raise OrcaError(f"{tensor} is a scale for {weight_name}, which is missing")
        _refuse_unless_plain(source, scaled)
        raise OrcaError(
            f"{tensor} is a scale for {weight_name}, which is {scaled.dtype}, not FP8. "
            f"If that was scaled already, take the scale out of {tensor.file}"
        )

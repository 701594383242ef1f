"""Finding the encoding of each of a release's tensors, and refusing by name those that aren't supported."""

import re
from typing import NamedTuple

from ...errors import OrcaError
from ...formats.dtypes import FLOATS
from ...formats.safetensors import Stored
from ..checkpoint import Checkpoint
from . import fp8
from .settings import quantization_settings, weight_schemes
from .weight import Weight

# Each returns the weights that it recognises. Whatever none of them claims is stored plainly.
ENCODINGS = (fp8.find_weights,)

_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_UNSUPPORTED_SUFFIXES = {
    ".qweight": "GPTQ or AWQ",
    ".weight_packed": "packed INT4 or FP4",
    ".weight_scale_2": "NVFP4",
    ".weight_zero_point": "asymmetric quantization",
    "_proj_blocks": "MXFP4",
    ".biases": "already an MLX build",
}
_SUPPORTED = "OrcaSAQ converts FP8, BF16, F16 and F32 releases"
_ACTIVATION_SCALE = re.compile(
    r"(\.|_proj_)(input|activation|output)_scale(_ub|_inv)?$|attn\.(k|v|kv|q|prob)_scale$|_proj\.[kv]_scale$"
)


class Contents(NamedTuple):
    weights: dict[str, Weight]
    activation_scales: list[str]  # With those of the KV cache. MLX has no use for them.


def read_weights(source: Checkpoint, per_head_kv_scales: bool) -> Contents:
    if method := _unsupported_method(source):
        raise OrcaError(f"{source.store.name} is {method}. {_SUPPORTED}")
    encoded: dict[str, Weight] = {}
    for find_weights in ENCODINGS:
        encoded |= find_weights(source, per_head_kv_scales)
    weight_scales: set[Stored] = set()
    for weight in encoded.values():
        if weight.scales:
            weight_scales.update(weight.scales.tensors)
    contents = Contents({}, [])
    for name, tensor in source.tensors.items():
        if name in encoded:
            contents.weights[name] = encoded[name]
        elif tensor in weight_scales:
            continue
        elif encoded and _ACTIVATION_SCALE.search(name):
            contents.activation_scales.append(name)
        else:
            _refuse_unless_plain(source, tensor)
            contents.weights[name] = Weight(tensor)
    return contents


def _unsupported_method(source: Checkpoint) -> str | None:
    settings = quantization_settings(source)
    mlx_settings = source.config.get("quantization")
    if isinstance(mlx_settings, dict) and "bits" in mlx_settings:
        return "already an MLX build"
    method = str(settings.get("quant_method", "fp8")).lower()
    if method not in _METHODS:
        return method.upper()
    formats = [settings.get("quant_algo"), settings.get("format"), source.config.get("expert_dtype")]
    if "fp4" in str(formats).lower():
        return "FP4"
    if "fnuz" in str(settings.get("fmt")):
        return f"FP8 in the {settings['fmt']} variant"
    for scheme in weight_schemes(settings):
        kind = "FP" if scheme.get("type") == "float" else "INT"
        element = f"{kind}{scheme.get('num_bits')}"
        if element != "FP8":
            return f"{element} (compressed-tensors)"
    return None


def _refuse_unless_plain(source: Checkpoint, tensor: Stored) -> None:
    for suffix, encoding in _UNSUPPORTED_SUFFIXES.items():
        if tensor.name.endswith(suffix):
            raise OrcaError(f"{tensor} shows that the source is {encoding}. {_SUPPORTED}")
    if tensor.name.endswith((".weight", "_proj")) and tensor.dtype not in FLOATS:
        raise OrcaError(f"{tensor} is {tensor.dtype}: packed FP4 or integer weights. {_SUPPORTED}")
    if tensor.name.endswith(("_scale_inv", ".weight_scale")):
        name = tensor.name.rpartition("_scale")[0]
        scaled = source.tensors.get(name)
        if scaled is None:
            raise OrcaError(f"{tensor} is a scale for {name}, which is missing")
        _refuse_unless_plain(source, scaled)
        raise OrcaError(f"{tensor} is a scale for {name}, which is {scaled.dtype}, not FP8")

"""Pairing each FP8 tensor with its scales, and refusing encodings that aren't FP8."""

import re
from math import prod
from typing import Any, NamedTuple

from ..errors import OrcaError
from ..formats import FLOATS, FP8
from .checkpoint import Checkpoint
from .headers import Stored

_SCALE_DTYPES = (*FLOATS, "F8_E8M0", "U8")
_ACTIVATION_SCALE = re.compile(
    r"(\.|_proj_)(input|activation|output)_scale(_ub|_inv)?$|attn\.(k|v|kv|q|prob)_scale$|_proj\.[kv]_scale$"
)
_WEIGHT_SCALE = re.compile(r"(_scale_inv|\.weight_scale)$")
_FOREIGN_SUFFIXES = {
    ".qweight": "GPTQ or AWQ",
    ".weight_packed": "packed INT4 or FP4",
    ".weight_scale_2": "NVFP4",
    ".weight_zero_point": "asymmetric quantization",
    "_proj_blocks": "MXFP4",
    ".biases": "already an MLX build",
}
_ONLY = "OrcaSAQ converts FP8, BF16, F16 and F32 releases"


class HeadBlocks(NamedTuple):
    """Scale blocks that run over each head's key rows and on into its value rows."""

    rows: int
    rows_before: int
    key_blocks: int
    value_blocks: int
    value_scale: Stored


class Weight(NamedTuple):
    """A source tensor and, if it is FP8, how to scale it. Each scale covers a block of its last two axes."""

    stored: Stored
    scale: Stored | None = None
    block: tuple[int, int] = (1, 1)
    heads: HeadBlocks | None = None


def read_weights(source: Checkpoint, per_head_kv: bool) -> tuple[dict[str, Weight], list[str]]:
    """The release's weights by name, and the names of the activation and KV scales that MLX has no use for."""
    settings = source.config.get("quantization_config") or source.text_config.get("quantization_config") or {}
    _refuse_foreign(source, settings)
    block, blocks_only = _declared_block(settings)
    scales = {name: _find_scale(source, tensor) for name, tensor in source.tensors.items() if tensor.dtype in FP8}
    companions = {scale.name for scale in scales.values()}
    weights = _per_head_weights(source, scales, block) if per_head_kv and block else {}
    unused = []
    for name, tensor in source.tensors.items():
        if name in companions or name in weights:
            continue
        if name in scales:
            weights[name] = Weight(tensor, scales[name], _block(tensor, scales[name], block, blocks_only))
        elif scales and _ACTIVATION_SCALE.search(name):
            unused.append(name)
        else:
            _refuse_stray(source, tensor)
            weights[name] = Weight(tensor)
    return weights, unused


def _refuse_foreign(source: Checkpoint, settings: Any) -> None:
    if not isinstance(settings, dict):
        raise OrcaError("config.json: quantization_config must hold keys and values")
    method = str(settings.get("quant_method", "fp8")).lower()
    found = None
    if isinstance(source.config.get("quantization"), dict) and "bits" in source.config["quantization"]:
        found = "already an MLX build"
    elif method not in ("fp8", "mxfp8", "fbgemm_fp8", "compressed-tensors", "modelopt"):
        found = method.upper()
    elif "fp4" in str([settings.get("quant_algo"), settings.get("format"), source.config.get("expert_dtype")]).lower():
        found = "FP4"
    elif "fnuz" in str(settings.get("fmt")):
        found = f"FP8 in the {settings['fmt']} variant"
    else:
        for scheme in _weight_schemes(settings):
            if (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
                kind = "FP" if scheme.get("type") == "float" else "INT"
                found = f"{kind}{scheme.get('num_bits')} (compressed-tensors)"
    if found:
        raise OrcaError(f"{source.store.name} is {found}. {_ONLY}")


def _refuse_stray(source: Checkpoint, tensor: Stored) -> None:
    for suffix, encoding in _FOREIGN_SUFFIXES.items():
        if tensor.name.endswith(suffix):
            raise OrcaError(f"{tensor} shows that the source is {encoding}. {_ONLY}")
    if tensor.name.endswith((".weight", "_proj")) and tensor.dtype not in FLOATS:
        raise OrcaError(f"{tensor} is {tensor.dtype}: packed FP4 or integer weights. {_ONLY}")
    if _WEIGHT_SCALE.search(tensor.name):
        name = tensor.name.rpartition("_scale")[0]
        if name in source.tensors:
            _refuse_stray(source, source.tensors[name])
        state = f"is {source.tensors[name].dtype}, not FP8" if name in source.tensors else "is missing"
        raise OrcaError(f"{tensor} is a scale for {name}, which {state}")


def _weight_schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    groups = settings.get("config_groups")
    schemes = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    return [scheme for scheme in schemes if isinstance(scheme, dict)]


def _declared_block(settings: dict[str, Any]) -> tuple[tuple[int, int] | None, bool]:
    """The config's block size, and whether every tensor must use it."""
    per_scheme = [
        [1, scheme["group_size"]] if scheme.get("group_size") else scheme.get("block_structure")
        for scheme in _weight_schemes(settings)
    ]
    implied = [1, 32] if settings.get("quant_method") == "mxfp8" else next(filter(None, per_scheme), None)
    block = settings.get("weight_block_size") or implied
    if block is None:
        return None, False
    if not (isinstance(block, list) and len(block) == 2 and all(type(n) is int and 0 < n < 1 << 31 for n in block)):
        raise OrcaError(f"config.json: the FP8 block size must be two positive whole numbers, not {block}")
    return (block[0], block[1]), all(per_scheme)


def _find_scale(source: Checkpoint, tensor: Stored) -> Stored:
    names = (
        f"{tensor.name}_scale_inv",
        f"{tensor.name}_scale",
        f"{tensor.name.removesuffix('.weight')}.scale",
    )
    scale = next(filter(None, map(source.tensors.get, names)), None)
    if scale is None:
        raise OrcaError(f"{tensor} is FP8 but has no scale ({names[0]} is missing)")
    if scale.dtype not in _SCALE_DTYPES:
        raise OrcaError(f"{scale} is {scale.dtype}; scales must be one of {', '.join(_SCALE_DTYPES)}")
    if len(tensor.shape) < 2 or 0 in tensor.shape:
        raise OrcaError(f"{tensor} is FP8 but not a matrix: its shape is {list(tensor.shape)}")
    return scale


def _block(tensor: Stored, scale: Stored, declared: tuple[int, int] | None, blocks_only: bool) -> tuple[int, int]:
    stack, (rows, columns) = tensor.shape[:-2], tensor.shape[-2:]

    def grid(block: tuple[int, int]) -> tuple[int, ...]:
        return (*stack, -(-rows // block[0]), -(-columns // block[1]))

    if declared and scale.shape == grid(declared):
        return declared
    if declared and stack and scale.shape == grid(declared[::-1]):  # Transposed experts.
        return declared[::-1]
    if not blocks_only:
        if prod(scale.shape) == 1 or scale.shape in (stack, (*stack, 1), (*stack, 1, 1)):
            return rows, columns
        if scale.shape in ((*stack, rows, 1), (*stack, rows)):
            return 1, columns
        if scale.shape == (*stack, 1, columns):
            return rows, 1
    expected = (
        f"blocks of {list(declared)} need {list(grid(declared))}" if declared else "config.json gives no block size"
    )
    raise OrcaError(f"{tensor} {list(tensor.shape)} has a scale grid of {list(scale.shape)}, but {expected}")


def _per_head_weights(source: Checkpoint, scales: dict[str, Stored], block: tuple[int, int]) -> dict[str, Weight]:
    key_rows = source.setting("head_dim") or block[0]
    value_rows = source.setting("v_head_dim") or key_rows
    key_blocks = -(-key_rows // block[0])
    value_blocks = -(-(key_rows + value_rows) // block[0]) - key_blocks
    weights = {}
    for name, key_scale in scales.items():
        value_name = name.replace(".k_proj.", ".v_proj.")
        if value_name == name or value_name not in scales:
            continue
        key, value, value_scale = source.tensors[name], source.tensors[value_name], scales[value_name]
        heads, across = key.shape[0] // key_rows, -(-key.shape[1] // block[1])
        per_head = ((heads * key_blocks, across), (heads * value_blocks, across), heads * value_rows)
        if (key_scale.shape, value_scale.shape, value.shape[0]) == per_head and heads * key_blocks != -(
            -key.shape[0] // block[0]
        ):
            for tensor, rows, before in ((key, key_rows, 0), (value, value_rows, key_rows)):
                layout = HeadBlocks(rows, before, key_blocks, value_blocks, value_scale)
                weights[tensor.name] = Weight(tensor, key_scale, block, layout)
    return weights

"""FP8: one byte a weight, and a tensor of scales beside it."""

from math import prod
from typing import Any, NamedTuple

from ...errors import OrcaError
from ...formats.dtypes import FLOATS, FP8, ceil_div
from ...formats.safetensors import Stored
from ..checkpoint import Checkpoint
from .scales import Block, BlockScales, HeadScales
from .settings import quantization_settings, weight_schemes
from .weight import Weight

_SCALE_DTYPES = (*FLOATS, "F8_E8M0", "U8")


class _Declared(NamedTuple):
    """The config's block size, and whether every tensor must use it."""

    block: Block | None
    is_required: bool


def find_weights(source: Checkpoint, per_head_kv_scales: bool) -> dict[str, Weight]:
    declared = _declared_block(quantization_settings(source))
    scale_of = {}
    for name, tensor in source.tensors.items():
        if tensor.dtype in FP8:
            scale_of[name] = _find_scale(source, tensor)
    weights = {}
    if per_head_kv_scales and declared.block:
        weights = _per_head_weights(source, scale_of, declared.block)
    for name, scale in scale_of.items():
        if name not in weights:
            tensor = source.tensors[name]
            block = _block_of(tensor, scale, declared)
            weights[name] = Weight(tensor, BlockScales.of(tensor, scale, block))
    return weights


def _declared_block(settings: dict[str, Any]) -> _Declared:
    per_scheme = []
    for scheme in weight_schemes(settings):
        per_scheme.append([1, scheme["group_size"]] if scheme.get("group_size") else scheme.get("block_structure"))
    if settings.get("weight_block_size"):
        block = settings["weight_block_size"]
    elif settings.get("quant_method") == "mxfp8":
        block = [1, 32]
    elif any(per_scheme):
        block = next(filter(None, per_scheme))
    else:
        return _Declared(None, is_required=False)
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(type(side) is int and 0 < side < 1 << 31 for side in block):
        raise OrcaError(f"config.json: the FP8 block size must be two positive whole numbers, not {block}")
    return _Declared(Block(*block), is_required=all(per_scheme))


def _find_scale(source: Checkpoint, tensor: Stored) -> Stored:
    names = (f"{tensor.name}_scale_inv", f"{tensor.name}_scale", f"{tensor.name.removesuffix('.weight')}.scale")
    scale = next(filter(None, map(source.tensors.get, names)), None)
    if scale is None:
        raise OrcaError(f"{tensor} is FP8 but has no scale ({names[0]} is missing)")
    if scale.dtype not in _SCALE_DTYPES:
        raise OrcaError(f"{scale} is {scale.dtype}; scales must be one of {', '.join(_SCALE_DTYPES)}")
    if len(tensor.shape) < 2 or 0 in tensor.shape:
        raise OrcaError(f"{tensor} is FP8 but not a matrix: its shape is {list(tensor.shape)}")
    return scale


def _block_of(tensor: Stored, scale: Stored, declared: _Declared) -> Block:
    block = declared.block
    if block:
        if scale.shape == block.grid_shape(tensor.shape):
            return block
        transposed = Block(block.columns, block.rows)
        if len(tensor.shape) > 2 and scale.shape == transposed.grid_shape(tensor.shape):  # Transposed experts.
            return transposed
    if not declared.is_required and (implied := _implied_block(tensor, scale)):
        return implied
    expected = "config.json gives no block size"
    if block:
        expected = f"blocks of {list(block)} need {list(block.grid_shape(tensor.shape))}"
    raise OrcaError(f"{tensor} {list(tensor.shape)} has a scale grid of {list(scale.shape)}, but {expected}")


def _implied_block(tensor: Stored, scale: Stored) -> Block | None:
    """A matrix, a row or a column. No other block can be told from shapes."""
    *stack, rows, columns = tensor.shape
    if prod(scale.shape) == 1 or scale.shape in ((*stack,), (*stack, 1), (*stack, 1, 1)):
        return Block(rows, columns)
    if scale.shape in ((*stack, rows, 1), (*stack, rows)):
        return Block(1, columns)
    if scale.shape == (*stack, 1, columns):
        return Block(rows, 1)
    return None


def _per_head_weights(source: Checkpoint, scale_of: dict[str, Stored], block: Block) -> dict[str, Weight]:
    """The keys and values whose scale grids fit `HeadScales`, and don't fit plain blocks."""
    key_rows = source.setting("head_dim") or block.rows
    value_rows = source.setting("v_head_dim") or key_rows
    key_blocks = ceil_div(key_rows, block.rows)
    value_blocks = ceil_div(key_rows + value_rows, block.rows) - key_blocks
    weights = {}
    for key_name, key_scale in scale_of.items():
        value_name = key_name.replace(".k_proj.", ".v_proj.")
        if value_name == key_name or value_name not in scale_of:
            continue
        key = source.tensors[key_name]
        value = source.tensors[value_name]
        value_scale = scale_of[value_name]
        heads = key.shape[0] // key_rows
        across = ceil_div(key.shape[1], block.columns)
        fits_heads = (
            key_scale.shape == (heads * key_blocks, across)
            and value_scale.shape == (heads * value_blocks, across)
            and value.shape[0] == heads * value_rows
        )
        if fits_heads and key_scale.shape != block.grid_shape(key.shape):
            of_keys = HeadScales(key_scale, value_scale, block, key_blocks, value_blocks, key_rows, rows_before=0)
            weights[key_name] = Weight(key, of_keys)
            weights[value_name] = Weight(value, of_keys._replace(head_rows=value_rows, rows_before=key_rows))
    return weights

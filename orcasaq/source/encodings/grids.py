"""Finding a weight's scale tensor, and the block that each scale covers."""

from math import prod
from typing import Any

from ...errors import OrcaError
from ...formats.safetensors import Stored
from ..checkpoint import Checkpoint
from .scales import EXPONENTS, Block, BlockScales
from .settings import quantization_settings, weight_schemes

MX_BLOCK = Block(1, 32)
_MODELOPT_BLOCK = Block(128, 128)


def find_scale(source: Checkpoint, name: str) -> Stored | None:
    """`name` is the weight's as a float tensor."""
    module = name.removesuffix(".weight")
    for candidate in (
        f"{name}_scale_inv",
        f"{name}_scale",
        f"{module}.scale",
        f"{name}_weight_scale",
        f"{module}.qscale_weight",
    ):
        if candidate in source.tensors:
            return source.tensors[candidate]
    # The shards of one table may share a scale.
    shared = source.tensors.get(f"{module.rpartition('.')[0]}.weight_scale")
    return shared if shared and prod(shared.shape) == 1 else None


def declared_blocks(source: Checkpoint) -> list[Block]:
    """A release may have several, and they needn't describe all of its tensors."""
    settings = quantization_settings(source)
    declared = [settings.get("weight_block_size")]
    for scheme in weight_schemes(settings):
        group_size = scheme.get("group_size")
        declared.append([1, group_size] if group_size and group_size != -1 else scheme.get("block_structure"))
    if settings.get("quant_method") == "mxfp8":
        declared.append(list(MX_BLOCK))
    return [_parse_block(block) for block in declared if block]


def block_scales(weight: Stored, shape: tuple[int, ...], scale: Stored, declared: list[Block]) -> BlockScales:
    """A block is never guessed from a ratio of shapes, as short edge blocks would make that wrong."""
    if len(shape) < 2 or 0 in shape:
        raise OrcaError(f"{weight} is quantized but not a matrix: its shape is {list(shape)}")
    grid = scale.shape
    candidates = list(declared)
    if len(grid) == len(shape) + 2 and grid[-1] == grid[-3] == 1:  # ModelOpt's [R, 1, C, 1].
        grid = (*grid[:-3], grid[-2])
        candidates.append(_MODELOPT_BLOCK)
    if scale.dtype in EXPONENTS:
        candidates.append(MX_BLOCK)
    if len(shape) > 2:  # Transposed experts.
        candidates += [Block(block.columns, block.rows) for block in candidates]
    fitting = [block for block in candidates if block.grid_shape(shape) == grid]
    block = fitting[0] if fitting else _implied_block(shape, grid)
    if block is None:
        expected = "config.json gives no block size"
        if declared:
            expected = f"blocks of {list(declared[0])} need {list(declared[0].grid_shape(shape))}"
        raise OrcaError(f"{weight} {list(shape)} has a scale grid of {list(scale.shape)}, but {expected}")
    return BlockScales.of(shape, scale, block)


def _parse_block(block: Any) -> Block:
    is_pair = isinstance(block, list) and len(block) == 2
    if not is_pair or not all(type(side) is int and 0 < side < 1 << 31 for side in block):
        raise OrcaError(f"config.json: the block size must be two positive whole numbers, not {block}")
    return Block(*block)


def _implied_block(shape: tuple[int, ...], grid: tuple[int, ...]) -> Block | None:
    """A matrix, a row or a column."""
    *stack, rows, columns = shape
    if prod(grid) == 1 or grid in ((*stack,), (*stack, 1), (*stack, 1, 1)):
        return Block(rows, columns)
    if grid in ((*stack, rows, 1), (*stack, rows)):
        return Block(1, columns)
    if grid == (*stack, 1, columns):
        return Block(rows, 1)
    return None

"""MXFP4 and NVFP4: two small floats a byte, under the names that each producer gives them."""

from math import prod

from ...errors import OrcaError
from ...formats.encoded import FP4
from ...formats.quant import Quant
from ...formats.safetensors import Stored
from ..checkpoint import Checkpoint
from .grids import find_scale
from .scales import EXPONENTS, Block, BlockScales, TwoLevelScales
from .weight import Hints, Weight

MXFP4 = Quant.of_mode("mxfp4")
NVFP4 = Quant.of_mode("nvfp4")


def find_weights(source: Checkpoint, unclaimed: dict[str, Stored], hints: Hints) -> list[Weight]:
    weights = []
    for tensor in unclaimed.values():
        if tensor.dtype in ("U8", "I8") and len(tensor.shape) >= 2 and (weight := _recognise(source, tensor)):
            weights.append(weight)
    return weights


def _recognise(source: Checkpoint, tensor: Stored) -> Weight | None:
    """By the shape of the scales: a config's block size may describe only the release's FP8 tensors."""
    if tensor.name.endswith("_blocks"):  # gpt-oss gives each group an axis of its own.
        module = tensor.name.removesuffix("_blocks")
        name = f"{module}.weight"
        scale = source.tensors.get(f"{module}_scales")
        shape = (*tensor.shape[:-2], prod(tensor.shape[-2:]))
    else:
        name = tensor.name.removesuffix("_packed")
        scale = find_scale(source, name)
        shape = tensor.shape
    if scale is None or scale.dtype not in (*EXPONENTS, "F8_E4M3") or len(shape) < 2 or 0 in shape:
        return None
    weight = Weight(name, tensor._replace(dtype="U8", shape=shape), FP4)
    if scale.dtype in EXPONENTS and (scales := _group_scales(weight, scale, MXFP4)):
        return weight._replace(scales=scales, exact_quant=MXFP4)
    if scales := _group_scales(weight, scale._replace(dtype="F8_E4M3"), NVFP4):
        return weight._replace(scales=_with_global(source, weight, scales), exact_quant=NVFP4)
    return None


def _group_scales(weight: Weight, scale: Stored, quant: Quant) -> BlockScales | None:
    block = Block(1, quant.group_size)
    return BlockScales.of(weight.shape, scale, block) if scale.shape == block.grid_shape(weight.shape) else None


def _with_global(source: Checkpoint, weight: Weight, groups: BlockScales) -> TwoLevelScales:
    """ModelOpt's global scale multiplies, and that of compressed-tensors divides."""
    multiplier = source.tensors.get(f"{groups.scale.name}_2") or source.tensors.get(f"{groups.scale.name}2")
    divisor = source.tensors.get(f"{weight.name}_global_scale")
    denominator = source.tensors.get(f"{weight.name}_outer_scale_denominator")
    if denominator:
        multiplier = source.tensors.get(f"{weight.name}_amax")
    global_scale = multiplier or divisor
    if global_scale is None:
        raise OrcaError(f"{weight.stored} is NVFP4, but {groups.scale.name}_2 or {weight.name}_global_scale is missing")
    matrices = prod(weight.shape[:-2])
    count = prod(global_scale.shape)
    rows = prod(weight.shape[:-1])
    if count not in (1, matrices, 2 * matrices) or rows % count or (denominator and prod(denominator.shape) != 1):
        raise OrcaError(f"{global_scale} {list(global_scale.shape)} isn't one scale for each matrix of {weight.name}")
    return TwoLevelScales(groups, global_scale, multiplier is None, rows // count, denominator)

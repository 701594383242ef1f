"""FP8 and MXFP8: one byte a weight, and a tensor of scales beside it."""

from ...errors import OrcaError
from ...formats.dtypes import FLOATS, FP8
from ...formats.quant import Quant
from ...formats.safetensors import Stored
from ..checkpoint import Checkpoint
from . import mimo
from .grids import MX_BLOCK, block_scales, declared_blocks, find_scale
from .scales import EXPONENTS, BlockScales
from .weight import Hints, Weight

_SCALE_DTYPES = (*FLOATS, *EXPONENTS)


def find_weights(source: Checkpoint, unclaimed: dict[str, Stored], hints: Hints) -> list[Weight]:
    blocks = declared_blocks(source)
    scale_of = {}
    for name, tensor in unclaimed.items():
        if tensor.dtype in FP8 or _is_mxfp8_as_bytes(source, tensor):
            scale_of[name] = _scale_of(source, tensor)
    weights: dict[str, Weight] = {}
    if hints.per_head_kv_scales and blocks:
        weights |= mimo.per_head_weights(source, scale_of, blocks[0])
    if hints.sharded_qkv and blocks:
        weights |= mimo.sharded_qkv_weights(source, scale_of, blocks[0])
    for name, scale in scale_of.items():
        if name not in weights:
            tensor = source.tensors[name]
            dtype = tensor.dtype if tensor.dtype in FP8 else "F8_E4M3"
            scales = block_scales(tensor, tensor.shape, scale, blocks)
            weights[name] = Weight(name, tensor, dtype, scales, _exact_quant(dtype, scales))
    return list(weights.values())


def _is_mxfp8_as_bytes(source: Checkpoint, tensor: Stored) -> bool:
    if tensor.dtype != "U8" or len(tensor.shape) < 2:
        return False
    scale = find_scale(source, tensor.name)
    return scale is not None and scale.dtype in EXPONENTS and scale.shape == MX_BLOCK.grid_shape(tensor.shape)


def _scale_of(source: Checkpoint, tensor: Stored) -> Stored:
    scale = find_scale(source, tensor.name)
    if scale is None:
        raise OrcaError(f"{tensor} is FP8 but has no scale ({tensor.name}_scale_inv is missing)")
    if scale.dtype not in _SCALE_DTYPES:
        raise OrcaError(f"{scale} is {scale.dtype}; scales must be one of {', '.join(_SCALE_DTYPES)}")
    return scale


def _exact_quant(dtype: str, scales: BlockScales) -> Quant | None:
    """A larger block's exponent can be repeated for each of its groups."""
    is_mx = dtype == "F8_E4M3" and scales.scale.dtype in EXPONENTS and scales.block.columns % MX_BLOCK.columns == 0
    return Quant.of_mode("mxfp8") if is_mx else None

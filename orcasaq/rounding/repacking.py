"""Carrying a quantized release's codes and scales into a build, with no error."""

import numpy as np

from ..errors import OrcaError
from ..formats.dtypes import are_finite, round_to, widen
from ..formats.quant import Packed, Quant
from ..formats.safetensors import Read
from ..source.encodings.scales import BlockScales, TwoLevelScales, multipliers, under_global
from ..source.encodings.soundness import are_plainly_sound
from ..source.slabs import Slab
from .methods import Repack

_E4M3_NAN = 0x7F
_SIGN_BIT = 0x80


def repack_slab(slab: Slab, read: Read, action: Repack) -> Packed:
    """The slab has whole rows, and its weight's exact format. MLX packs codes in the order that releases do."""
    quant = action.quant
    codes = slab.stored_rows(read).view(np.uint8)
    if slab.weight.dtype == "F8_E4M3" and (codes.view(np.int8).max() == _E4M3_NAN or codes.max() == 0xFF):
        raise OrcaError(f"{slab.weight.stored} holds NaN or infinite values")
    if slab.weight.dtype == "I8":
        codes = codes ^ np.uint8(_SIGN_BIT)  # Adds 128.
    weight = np.ascontiguousarray(codes).view(np.uint32)
    blocks = group_scales(slab)
    scales = _scale_of_each_group(slab, read, blocks, quant)
    if quant.is_affine:
        scales = multipliers(scales, blocks.scale.dtype)
        _check(slab, read, scales)
        code_of_zero = 1 << (quant.bits - 1)
        if blocks.scale.dtype != action.dtype:
            scales = widen(round_to(scales, action.dtype), action.dtype)
            if not are_finite(round_to(code_of_zero * scales, action.dtype), action.dtype):
                raise OrcaError(f"{blocks.scale} holds values too large for {action.dtype}")
        return Packed(weight, scales, -code_of_zero * scales)
    # Among bytes that are sound, order is the same as among their values.
    _check(slab, read, multipliers(np.array([scales.min(), scales.max()]), blocks.scale.dtype))
    return Packed(weight, scales)


def global_scale(slab: Slab, read: Read) -> np.ndarray:
    """That of an NVFP4 slab, as one row of one float32."""
    assert isinstance(slab.weight.scales, TwoLevelScales)
    return slab.weight.scales.globals(read, slab.covered[:1]).reshape(1, 1)


def group_scales(slab: Slab) -> BlockScales:
    """Those of a slab that has an exact format."""
    scales = slab.weight.scales
    if isinstance(scales, TwoLevelScales):
        return scales.groups
    assert isinstance(scales, BlockScales)
    return scales


def _scale_of_each_group(slab: Slab, read: Read, blocks: BlockScales, quant: Quant) -> np.ndarray:
    grid = blocks.stored_grid(read, slab.covered, slab.columns[:: quant.group_size])
    if blocks.block == (1, quant.group_size):
        return slab.own_rows(grid.values)
    return grid.values.take(grid.of_column, axis=1).take(slab.own_rows(grid.of_row), axis=0)


def _check(slab: Slab, read: Read, scales: np.ndarray) -> None:
    smallest = scales.min()
    largest = scales.max()
    if isinstance(slab.weight.scales, TwoLevelScales) and smallest >= 0:
        factors = slab.weight.scales.globals(read, slab.covered[:1])
        largest = under_global(largest, factors[0], slab.weight.scales.divides)
    if not are_plainly_sound(group_scales(slab).scale, smallest, largest):
        slab.encoded(read)  # It looks closer, and raises.

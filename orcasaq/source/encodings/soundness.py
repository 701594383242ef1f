"""Refusing scales that no encoder writes."""

import numpy as np

from ...errors import OrcaError
from ...formats.encoded import E8M0_VALUES, FP4, FP4_IN_A_BYTE, INT4, NIBBLES, Encoded, one_to_a_byte
from ...formats.safetensors import Stored
from .scales import EXPONENTS

# A scale is about its block's largest weight over its largest code. True inverses are far above this.
LARGEST_SCALE = 8.0
_INTEGERS = (INT4, "I8", "U8")
_MAGNITUDE_BITS = 0x7F


def are_plainly_sound(scale: Stored, dtype: str, smallest: float, largest: float) -> bool:
    """From the extremes of some scales for codes of `dtype`. If not, `check_scales` must look at the codes."""
    if scale.dtype in EXPONENTS:
        # Releases in MXFP4 do have weights of hundreds.
        return E8M0_VALUES[0] < largest <= (np.inf if dtype in (FP4, FP4_IN_A_BYTE) else LARGEST_SCALE)
    # One byte can underflow in a single group.
    lower_end_is_sound = smallest >= 0 if scale.dtype == "F8_E4M3" else smallest > 0
    return lower_end_is_sound and 0 < largest <= LARGEST_SCALE


def check_scales(scale: Stored, matrix: Encoded) -> None:
    """A block whose codes are all zero is dead, and its scale may have any size."""
    scales = matrix.scales
    if not np.isfinite(scales).all():
        raise OrcaError(f"{scale} holds a scale that is NaN or infinite")
    if matrix.dtype in _INTEGERS:  # Some encoders flip a group's sign, to use the extra negative code.
        scales = np.abs(scales)
    if scales.min() < 0:
        raise OrcaError(f"{scale} holds a negative scale")
    if are_plainly_sound(scale, matrix.dtype, scales.min(), scales.max()):
        return
    live_scales = scales[matrix.blocks].T[_is_live(matrix)]
    if not live_scales.size or are_plainly_sound(scale, matrix.dtype, live_scales.min(), live_scales.max()):
        return
    if live_scales.max() <= LARGEST_SCALE:
        raise OrcaError(f"{scale} holds a scale of zero for weights that aren't zero. Download the file again")
    raise OrcaError(
        f"{scale} holds a scale of {live_scales.max():.4g}, which is too large for any weight. "
        "Scales must be multipliers, even under the name scale_inv, and these look like true inverses"
    )


def _is_live(matrix: Encoded) -> np.ndarray:
    codes = matrix.codes
    if matrix.dtype in NIBBLES:
        codes, _ = one_to_a_byte(codes, matrix.dtype)
    if matrix.dtype in _INTEGERS:
        return codes != (128 if matrix.dtype == "U8" else 0)
    return (codes & _MAGNITUDE_BITS) != 0

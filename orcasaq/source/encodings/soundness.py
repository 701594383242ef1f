"""Refusing scales that no encoder writes."""

import numpy as np

from ...errors import OrcaError
from ...formats.encoded import E8M0_VALUES, FP4, FP4_IN_A_BYTE, INT4, NIBBLES, Encoded, one_to_a_byte
from ...formats.runs import runs_of
from ...formats.safetensors import Stored
from .scales import EXPONENTS

# A scale is about its block's largest weight over its largest code. True inverses are far above this.
LARGEST_SCALE = 8.0
# Releases in MXFP4 do have weights of hundreds, so they have limits of their own: for any scale, and for most.
_LARGEST_MXFP4_SCALE = 2.0**14
_LARGEST_USUAL_MXFP4_SCALE = 32.0
_SMALLEST_HOLE = 2048  # In scales of one byte.
_INTEGERS = (INT4, "I8", "U8")
_MAGNITUDE_BITS = 0x7F


def are_plainly_sound(scale: Stored, smallest: float, largest: float) -> bool:
    """From the extremes of some scales. If not, `check_scales` must look closer."""
    return _zero_of(scale) < smallest and largest <= LARGEST_SCALE


def check_scales(scale: Stored, matrix: Encoded) -> None:
    """A block whose codes are all zero is dead, and its scale may have any size."""
    scales = matrix.scales.T  # By rows, as they are stored.
    if not np.isfinite(scales).all():
        raise OrcaError(f"{scale} holds a scale that is NaN or infinite")
    if matrix.dtype in _INTEGERS:  # Some encoders flip a group's sign, to use the extra negative code.
        scales = np.abs(scales)
    if scales.min() < 0:
        raise OrcaError(f"{scale} holds a negative scale")
    if _any_is_live(_unlikely_zeros(scale, scales), matrix):
        raise OrcaError(f"{scale} holds a scale of zero for weights that aren't zero. Download the file again")
    too_large = _too_large(scale, scales, matrix.dtype)
    if _any_is_live(too_large, matrix):
        raise OrcaError(
            f"{scale} holds a scale of {scales[too_large].max():.4g}, which is too large for any weight. "
            "Scales must be multipliers, even under the name scale_inv, and these look like true inverses"
        )


def _zero_of(scale: Stored) -> float:
    """What a scale of zero bytes stands for."""
    return E8M0_VALUES[0] if scale.dtype in EXPONENTS else 0


def _unlikely_zeros(scale: Stored, scales: np.ndarray) -> np.ndarray:
    """One byte can underflow, in single groups or in whole rows. A hole is a long run that starts or ends in a row."""
    is_zero = scales <= _zero_of(scale)
    if scale.dtype not in (*EXPONENTS, "F8_E4M3") or is_zero.all():
        return is_zero
    if scale.dtype in EXPONENTS and is_zero.mean() > 0.5:  # They underflow only for weights under 1e-37.
        return is_zero
    runs = runs_of(is_zero)
    is_long = runs[:, 1] - runs[:, 0] >= min(_SMALLEST_HOLE, scales.size // 4)
    is_torn = (runs % scales.shape[1]).any(axis=1)
    in_hole = np.zeros(scales.size, bool)
    for start, stop in runs[is_long & is_torn]:
        in_hole[start:stop] = True
    return in_hole.reshape(scales.shape)


def _too_large(scale: Stored, scales: np.ndarray, dtype: str) -> np.ndarray:
    if scale.dtype not in EXPONENTS or dtype not in (FP4, FP4_IN_A_BYTE):
        return scales > LARGEST_SCALE
    is_unusual = scales > _LARGEST_USUAL_MXFP4_SCALE
    return is_unusual if is_unusual.mean() > 0.5 else scales > _LARGEST_MXFP4_SCALE


def _any_is_live(suspects: np.ndarray, matrix: Encoded) -> bool:
    """Whether one of these scales has a code that isn't zero."""
    return bool(suspects.any() and (suspects[:, matrix.blocks] & _is_live(matrix)).any())


def _is_live(matrix: Encoded) -> np.ndarray:
    codes = matrix.codes
    if matrix.dtype in NIBBLES:
        codes, _ = one_to_a_byte(codes, matrix.dtype)
    if matrix.dtype in _INTEGERS:
        return codes != (128 if matrix.dtype == "U8" else 0)
    return (codes & _MAGNITUDE_BITS) != 0

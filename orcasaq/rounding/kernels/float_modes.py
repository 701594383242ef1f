"""Rounding a group to MLX's float modes: mxfp4, nvfp4 and mxfp8."""

import numpy as np

from .compiling import inlined
from .lanes import LANES, Lanes, cast, fabs, if_less, load, reinterpret, rint, splat, store
from .tiles import F32_BIAS, F32_MANTISSA_BITS, shorten

_LARGEST_E2M1 = 6.0
_LARGEST_E4M3 = 448.0
_SMALLEST_E4M3 = 2.0**-9
_NVFP4_GROUP_SIZE = 16


@inlined
def _nearest_code(magnitude: Lanes, mantissa_bits: int, bias: int) -> tuple[Lanes, Lanes]:
    """A small float's code without its sign, and the value that it stands for. Ties go to even."""
    dropped_bits = F32_MANTISSA_BITS - mantissa_bits
    normal = shorten(magnitude, dropped_bits)
    normal_code = cast((reinterpret(normal) >> dropped_bits) + ((bias - F32_BIAS) << mantissa_bits))
    subnormals_in_one = 1 << (bias - 1 + mantissa_bits)
    subnormal_code = rint(magnitude * subnormals_in_one)
    smallest_normal = (1 << mantissa_bits) / subnormals_in_one
    code = if_less(magnitude, smallest_normal, subnormal_code, normal_code)
    value = if_less(magnitude, smallest_normal, subnormal_code / subnormals_in_one, normal)
    return code, value


@inlined
def _power_of_two_above(ideal: Lanes) -> tuple[Lanes, Lanes]:
    """An E8M0 code and its value. Rounding up means that no weight is clipped."""
    all_mantissa_bits = (1 << F32_MANTISSA_BITS) - 1
    exponent = max((reinterpret(ideal) + all_mantissa_bits) >> F32_MANTISSA_BITS, 1)
    return cast(exponent), reinterpret(exponent << F32_MANTISSA_BITS)


@inlined
def round_to_floats(group: np.ndarray, size: int, bits: int, codes: np.ndarray) -> Lanes:
    """Fill `codes` with each weight's code, and return the code of the group's scale."""
    largest_code = _LARGEST_E2M1 if bits == 4 else _LARGEST_E4M3
    mantissa_bits = 1 if bits == 4 else 3
    bias = 1 if bits == 4 else 7
    peak = splat(0.0)
    for column in range(size):
        peak = max(fabs(load(group, column * LANES)), peak)
    ideal = peak / largest_code
    if size == _NVFP4_GROUP_SIZE:
        scale_code, scale = _nearest_code(min(max(ideal, _SMALLEST_E4M3), _LARGEST_E4M3), 3, 7)
    else:
        scale_code, scale = _power_of_two_above(ideal)
    for column in range(size):
        weight = load(group, column * LANES)
        code, _ = _nearest_code(min(fabs(weight) / scale, largest_code), mantissa_bits, bias)
        sign = if_less(weight, 0.0, 1 << (bits - 1), 0.0)
        store(codes, column * LANES, code + sign)
    return if_less(peak, np.inf, scale_code, np.inf)

"""Choosing one group's scale and bias, so that weight = scale * code + bias. Codes run from 0 to `top`."""

import numpy as np

from .compiling import inlined
from .lanes import LANES, Lanes, fabs, fma, if_less, load, rint, splat
from .tiles import shorten

_SMALLEST_STEP = 1e-7


@inlined
def _extremes(group: np.ndarray, size: int) -> tuple[Lanes, Lanes]:
    """Even and odd columns are taken apart, as two chains hide the latency of min and max."""
    even_low = even_high = odd_low = odd_high = load(group, 0)
    for column in range(0, size, 2):
        even = load(group, column * LANES)
        odd = load(group, (column + 1) * LANES)
        even_low = min(even, even_low)
        even_high = max(even, even_high)
        odd_low = min(odd, odd_low)
        odd_high = max(odd, odd_high)
    return min(even_low, odd_low), max(even_high, odd_high)


@inlined
def _anchored_grid(low: Lanes, high: Lanes, top: float) -> tuple[Lanes, Lanes]:
    """MLX's grid: exact at zero and at the weight of largest magnitude."""
    step = max((high - low) / top, _SMALLEST_STEP)
    signed_step = if_less(fabs(high), fabs(low), step, 0.0 - step)
    edge = if_less(fabs(high), fabs(low), low, high)
    steps_to_zero = rint(edge / signed_step)
    scale = if_less(0.0, fabs(steps_to_zero), edge / steps_to_zero, signed_step)
    bias = if_less(0.0, fabs(steps_to_zero), edge, 0.0)
    return scale, bias


@inlined
def fit_nearest(group: np.ndarray, size: int, top: float) -> tuple[Lanes, Lanes]:
    low, high = _extremes(group, size)
    return _anchored_grid(low, high, top)


@inlined
def _refit(
    group: np.ndarray, size: int, top: float, importance: np.ndarray, total: float, scale: Lanes, bias: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """A grid's weighted squared error, and the least-squares scale and bias for the codes that it picks.

    It regresses the misses, not the weights, because float32 sums of weights cancel at 8 bits.
    """
    inverse = 1.0 / scale
    shift = 0.0 - bias * inverse
    # Sums over the group, each weighted by importance.
    codes = squared_codes = misses = misses_by_codes = squared_misses = splat(0.0)
    for column in range(size):
        position = fma(load(group, column * LANES), inverse, shift)
        code = min(max(rint(position), 0.0), top)
        miss = position - code
        weighted_code = code * importance[column]
        weighted_miss = miss * importance[column]
        codes = codes + weighted_code
        squared_codes = fma(weighted_code, code, squared_codes)
        misses = misses + weighted_miss
        misses_by_codes = fma(weighted_miss, code, misses_by_codes)
        squared_misses = fma(weighted_miss, miss, squared_misses)
    slope = (misses_by_codes * total - misses * codes) / (squared_codes * total - codes * codes)
    intercept = (misses - slope * codes) / total
    error = squared_misses * scale * scale
    return error, fma(scale, slope, scale), fma(scale, intercept, bias)


@inlined
def fit_search(
    group: np.ndarray, size: int, top: float, importance: np.ndarray, dropped_bits: int
) -> tuple[Lanes, Lanes]:
    """The best of MLX's grid, four ranges clipped by half a step or not at each end, and a refit of each."""
    low, high = _extremes(group, size)
    step = max((high - low) / top, _SMALLEST_STEP)
    total = np.float32(0)
    for column in range(size):
        total += importance[column]
    scale, bias = _anchored_grid(low, high, top)
    best_scale = scale
    best_bias = bias
    best_error = splat(np.inf)
    for start in range(5):
        if start:
            clipped_below = 0.5 * (start & 1)
            clipped_above = 0.5 * ((start >> 1) & 1)
            scale = step * (1 - (clipped_below + clipped_above) / top)
            bias = fma(step, clipped_below, low)
        for _ in range(2):
            # Judged as stored. A degenerate refit gives NaN, which never counts as less.
            scale = shorten(scale, dropped_bits)
            bias = shorten(bias, dropped_bits)
            error, next_scale, next_bias = _refit(group, size, top, importance, total, scale, bias)
            best_scale = if_less(error, best_error, scale, best_scale)
            best_bias = if_less(error, best_error, bias, best_bias)
            best_error = min(error, best_error)
            scale = next_scale
            bias = next_bias
    return best_scale, best_bias

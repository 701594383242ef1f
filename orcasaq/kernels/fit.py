"""Choosing one group's scale and bias, so that weight = scale * code + bias."""

import numpy as np

from .lanes import LANES, Lanes, fabs, fma, if_less, inlined, load, rint, splat
from .tiles import shorten


@inlined
def _extremes(group: np.ndarray, size: int) -> tuple[Lanes, Lanes]:
    low = high = other_low = other_high = load(group, 0)
    for column in range(0, size, 2):  # Two chains hide the latency of min and max.
        value, other = load(group, column * LANES), load(group, (column + 1) * LANES)
        low, high = min(value, low), max(value, high)
        other_low, other_high = min(other, other_low), max(other, other_high)
    return min(low, other_low), max(high, other_high)


@inlined
def _anchored_grid(low: Lanes, high: Lanes, top: float) -> tuple[Lanes, Lanes]:
    """MLX's grid: exact at zero and at the weight of largest magnitude."""
    step = max((high - low) / top, 1e-7)
    scale = if_less(fabs(high), fabs(low), step, 0.0 - step)
    edge = if_less(fabs(high), fabs(low), low, high)
    zero = rint(edge / scale)
    return if_less(0.0, fabs(zero), edge / zero, scale), if_less(0.0, fabs(zero), edge, 0.0)


@inlined
def fit_nearest(group: np.ndarray, size: int, top: float) -> tuple[Lanes, Lanes]:
    low, high = _extremes(group, size)
    return _anchored_grid(low, high, top)


@inlined
def _refit(
    group: np.ndarray, size: int, top: float, importance: np.ndarray, total: float, scale: Lanes, bias: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """A grid's weighted squared error, and the least-squares grid for the codes that it picks.

    It regresses the misses, not the weights, because float32 sums of weights cancel at 8 bits.
    """
    inverse = 1.0 / scale
    shift = 0.0 - bias * inverse
    codes = squares = misses = products = error = splat(0.0)
    for column in range(size):
        position = fma(load(group, column * LANES), inverse, shift)
        code = min(max(rint(position), 0.0), top)
        miss = position - code
        weighted_code, weighted_miss = code * importance[column], miss * importance[column]
        codes, squares = codes + weighted_code, fma(weighted_code, code, squares)
        misses, products = misses + weighted_miss, fma(weighted_miss, code, products)
        error = fma(weighted_miss, miss, error)
    slope = (products * total - misses * codes) / (squares * total - codes * codes)
    return error * scale * scale, fma(scale, slope, scale), fma(scale, (misses - slope * codes) / total, bias)


@inlined
def fit_search(
    group: np.ndarray, size: int, top: float, importance: np.ndarray, dropped_bits: int
) -> tuple[Lanes, Lanes]:
    """The best of MLX's grid, four ranges clipped by half a step or not at each end, and a refit of each."""
    low, high = _extremes(group, size)
    step = max((high - low) / top, 1e-7)
    total = np.float32(0)
    for column in range(size):
        total += importance[column]
    best_scale, best_bias = scale, bias = _anchored_grid(low, high, top)
    best_error = splat(np.inf)
    for start in range(5):
        if start:
            below, above = 0.5 * (start & 1), 0.5 * (start >> 1 & 1)
            scale, bias = step * (1 - (below + above) / top), fma(step, below, low)
        for _ in range(2):
            # Judged as stored. A degenerate refit gives NaN, which never counts as less.
            scale, bias = shorten(scale, dropped_bits), shorten(bias, dropped_bits)
            error, next_scale, next_bias = _refit(group, size, top, importance, total, scale, bias)
            best_scale = if_less(error, best_error, scale, best_scale)
            best_bias = if_less(error, best_error, bias, best_bias)
            best_error = min(error, best_error)
            scale, bias = next_scale, next_bias
    return best_scale, best_bias

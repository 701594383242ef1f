"""Choosing one group's scale and bias, so that weight = scale * code + bias. Codes run from 0 to `top`."""

import numpy as np

from .compiling import inlined
from .lanes import LANES, Lanes, count_less, fabs, fma, if_less, load, rint, splat, store
from .tiles import shorten

STARTS = 5  # Of a search: MLX's grid, and four clipped ranges.
MOST_BITS_FOR_GAIN = 3  # Above this, a fit shrinks weights by less than a 16-bit scale can make up for.
_SMALLEST_STEP = 1e-7
_MOST_GAIN = 2.0
# A weight is quiet under this share of its group's mean magnitude, and a column if this many of its 16 are.
_QUIET_SHARE = 0.35
_QUIET_ROWS = 12
_QUIET_IMPORTANCE = 300


@inlined
def extremes(group: np.ndarray, size: int) -> tuple[Lanes, Lanes]:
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
    low, high = extremes(group, size)
    return _anchored_grid(low, high, top)


@inlined
def starting_grid(start: int, low: Lanes, high: Lanes, top: float, least_clipped: float) -> tuple[Lanes, Lanes]:
    """MLX's grid first. The others clip the range by `least_clipped` steps at each end, or by half a step more."""
    if start == 0:
        return _anchored_grid(low, high, top)
    step = max((high - low) / top, _SMALLEST_STEP)
    clipped_below = least_clipped + 0.5 * (start & 1)
    clipped_above = least_clipped + 0.5 * ((start >> 1) & 1)
    return step * (1 - (clipped_below + clipped_above) / top), fma(step, clipped_below, low)


@inlined
def stress_quiet_columns(group: np.ndarray, size: int, importance: np.ndarray, stressed: np.ndarray) -> None:
    """Training leaves nearly all weights near zero in a column whose inputs are massive, as a first token's can be.

    MLX's grid holds zero exactly. A search that let go of that would multiply its offset by those inputs.
    """
    magnitudes = splat(0.0)
    for column in range(size):
        magnitudes = magnitudes + fabs(load(group, column * LANES))
    limit = magnitudes * (_QUIET_SHARE / size)
    for column in range(size):
        is_quiet = count_less(fabs(load(group, column * LANES)), limit) >= _QUIET_ROWS
        stressed[column] = importance[column] * (_QUIET_IMPORTANCE if is_quiet else 1)


@inlined
def round_to_grid(group: np.ndarray, size: int, top: float, scale: Lanes, bias: Lanes, codes: np.ndarray) -> None:
    for column in range(size):
        position = (load(group, column * LANES) - bias) / scale
        store(codes, column * LANES, min(max(rint(position), 0.0), top))


@inlined
def with_unit_gain(
    group: np.ndarray, size: int, importance: np.ndarray, codes: np.ndarray, scale: Lanes, bias: Lanes
) -> tuple[Lanes, Lanes]:
    """The grid, stretched until the codes stand for as much of the weights as there is.

    The least squared error shrinks weights by a tenth at 2 bits. Unlike noise, that adds up from layer to layer.
    """
    wanted = found = splat(0.0)
    for column in range(size):
        weight = load(group, column * LANES)
        weighted = weight * importance[column]
        wanted = fma(weighted, weight, wanted)
        found = fma(weighted, fma(load(codes, column * LANES), scale, bias), found)
    gain = if_less(wanted, found * _MOST_GAIN, wanted / found, 1.0)
    return scale * gain, bias * gain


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
    low, high = extremes(group, size)
    total = np.float32(0)
    for column in range(size):
        total += importance[column]
    best_scale, best_bias = _anchored_grid(low, high, top)
    best_error = splat(np.inf)
    for start in range(STARTS):
        scale, bias = starting_grid(start, low, high, top, 0.0)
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

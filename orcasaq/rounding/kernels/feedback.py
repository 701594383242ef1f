"""The compiled part of calibrated rounding: one group of columns, whose errors count by a whole Hessian.

With that Hessian as `spread @ diag(importance) @ spread.T`, and `spread` upper triangular with ones on its diagonal,
a row's loss is the weighted sum of its squared misses, which are `errors @ spread`. So each column is rounded toward
its own weight, plus what the earlier columns' errors have added to its miss.
"""

from typing import NamedTuple

import numpy as np

from .compiling import inlined, kernel
from .fit import STARTS, extremes, starting_grid, with_unit_gain
from .lanes import LANES, Lanes, fma, if_less, load, rint, splat, store
from .tiles import pack_group, shorten

_LEAST_CLIPPED = 0.2  # Of a step. Later groups make up for much of what is clipped.
_BITS_FOR_GAIN = 2  # At 3 bits, feedback has left so little shrinkage that undoing it raised KL.


class Metric(NamedTuple):
    """For one group of one matrix, or with a leading axis for a stack of them."""

    spread: np.ndarray  # [size, size]
    importance: np.ndarray  # [size]
    spread_ones: np.ndarray  # [size]: ones @ spread
    places: np.ndarray  # [size]: where each column lies in the group as it is stored


class Room(NamedTuple):
    """Each holds a group of one band, with a vector for each column."""

    group: np.ndarray
    spread_group: np.ndarray  # group @ spread
    errors: np.ndarray
    codes: np.ndarray
    spare: np.ndarray
    words: np.ndarray


@inlined
def _spread_to_four(values: np.ndarray, count: int, spread: np.ndarray, first: int, sums: np.ndarray) -> None:
    """Columns `first` to `first + 3` of `values[:count] @ spread`. Each value is loaded once for all four."""
    sum_0 = sum_1 = sum_2 = sum_3 = splat(0.0)
    for column in range(count):
        value = load(values, column * LANES)
        sum_0 = fma(value, spread[column, first], sum_0)
        sum_1 = fma(value, spread[column, first + 1], sum_1)
        sum_2 = fma(value, spread[column, first + 2], sum_2)
        sum_3 = fma(value, spread[column, first + 3], sum_3)
    store(sums, first * LANES, sum_0)
    store(sums, (first + 1) * LANES, sum_1)
    store(sums, (first + 2) * LANES, sum_2)
    store(sums, (first + 3) * LANES, sum_3)


@inlined
def _try_grid(metric: Metric, room: Room, top: float, scale: Lanes, bias: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Fills `room.codes`. Returns their loss, and the scale and bias that would give them the least."""
    inverse = 1.0 / scale
    # Weighted sums of products, with codes and ones as they are once spread.
    loss = squared_codes = codes_by_ones = misses_by_codes = misses_by_ones = splat(0.0)
    squared_ones = np.float32(0)
    for first in range(0, len(metric.importance), 4):
        _spread_to_four(room.errors, first, metric.spread, first, room.spare)
        for column in range(first, first + 4):
            at = column * LANES
            carried = load(room.spare, at)
            for earlier in range(first, column):
                carried = fma(load(room.errors, earlier * LANES), metric.spread[earlier, column], carried)
            above_bias = load(room.group, at) - bias
            code = min(max(rint((above_bias + carried) * inverse), 0.0), top)
            error = above_bias - code * scale
            store(room.codes, at, code)
            store(room.errors, at, error)

            miss = error + carried
            one = metric.spread_ones[column]
            spread_code = (load(room.spread_group, at) - miss - bias * one) * inverse
            weighted_miss = miss * metric.importance[column]
            weighted_code = spread_code * metric.importance[column]
            loss = fma(weighted_miss, miss, loss)
            squared_codes = fma(weighted_code, spread_code, squared_codes)
            codes_by_ones = fma(weighted_code, one, codes_by_ones)
            misses_by_codes = fma(weighted_miss, spread_code, misses_by_codes)
            misses_by_ones = fma(weighted_miss, one, misses_by_ones)
            squared_ones += metric.importance[column] * one * one
    determinant = squared_codes * squared_ones - codes_by_ones * codes_by_ones
    slope = (misses_by_codes * squared_ones - misses_by_ones * codes_by_ones) / determinant
    intercept = (misses_by_ones - slope * codes_by_ones) / squared_ones
    return loss, scale + slope, bias + intercept


@inlined
def _best_grid(metric: Metric, room: Room, top: float, dropped_bits: int) -> tuple[Lanes, Lanes]:
    """Each start and its refit are tried with feedback, and then the best one's refit."""
    low, high = extremes(room.group, len(metric.importance))
    best_scale, best_bias = starting_grid(0, low, high, top, _LEAST_CLIPPED)
    scale = refitted_best_scale = best_scale
    bias = refitted_best_bias = best_bias
    best_loss = splat(np.inf)
    for trial in range(2 * STARTS + 1):
        if trial == 2 * STARTS:
            scale = refitted_best_scale
            bias = refitted_best_bias
        elif trial % 2 == 0:
            scale, bias = starting_grid(trial // 2, low, high, top, _LEAST_CLIPPED)
        # Judged as stored. A degenerate refit gives NaN, which never counts as less.
        tried_scale = shorten(scale, dropped_bits)
        tried_bias = shorten(bias, dropped_bits)
        loss, scale, bias = _try_grid(metric, room, top, tried_scale, tried_bias)
        best_scale = if_less(loss, best_loss, tried_scale, best_scale)
        best_bias = if_less(loss, best_loss, tried_bias, best_bias)
        refitted_best_scale = if_less(loss, best_loss, scale, refitted_best_scale)
        refitted_best_bias = if_less(loss, best_loss, bias, refitted_best_bias)
        best_loss = min(loss, best_loss)
    return best_scale, best_bias


@inlined
def _round_band(metric: Metric, room: Room, bits: int, dropped_bits: int) -> tuple[Lanes, Lanes]:
    """Fills `room.codes` and `room.words`, and returns the scale and bias."""
    size = len(metric.importance)
    top = np.float32((1 << bits) - 1)
    for first in range(0, size, 4):
        _spread_to_four(room.group, first + 4, metric.spread, first, room.spread_group)
    scale, bias = _best_grid(metric, room, top, dropped_bits)
    _try_grid(metric, room, top, scale, bias)
    if bits == _BITS_FOR_GAIN:
        scale, bias = with_unit_gain(room.group, size, metric.importance, room.codes, scale, bias)
    for column in range(size):
        store(room.spare, metric.places[column] * LANES, load(room.codes, column * LANES))
    pack_group(room.spare, size, splat(1.0), splat(0.0), bits, room.words)
    return shorten(scale, dropped_bits), shorten(bias, dropped_bits)


@kernel
def round_bands(
    targets: np.ndarray,  # [matrices, size, rows]. They are overwritten with what the codes stand for.
    metrics: Metric,
    bits: int,
    dropped_bits: int,
    first_band: int,  # Bands are numbered through all the matrices.
    end_band: int,
    room: Room,
    words: np.ndarray,  # [matrices, a group's words, rows]
    grids: np.ndarray,  # [matrices, 2, rows]: scales and biases
) -> None:
    _, size, rows = targets.shape
    for band in range(first_band, end_band):
        matrix, row = divmod(band * LANES, rows)
        metric = Metric(
            metrics.spread[matrix], metrics.importance[matrix], metrics.spread_ones[matrix], metrics.places[matrix]
        )
        for column in range(size):
            store(room.group, column * LANES, load(targets[matrix, column], row))
        scale, bias = _round_band(metric, room, bits, dropped_bits)
        for column in range(size):
            store(targets[matrix, column], row, fma(load(room.codes, column * LANES), scale, bias))
        for word in range(words.shape[1]):
            store(words[matrix, word], row, load(room.words, word * LANES))
        store(grids[matrix, 0], row, scale)
        store(grids[matrix, 1], row, bias)

"""The compiled loops over a matrix, one band of 16 rows at a time. Arrays are flat and come from the caller."""

import numpy as np

from .compiling import inlined, kernel
from .fit import MOST_BITS_FOR_GAIN, fit_nearest, fit_search, round_to_grid, stress_quiet_columns, with_unit_gain
from .float_modes import round_to_floats
from .lanes import LANES, Lanes, fma, load, splat, store
from .tiles import TILE_COLUMNS, CodeBuffer, decode_tile, pack_group, read_rows, shorten, unpack_code, write_rows

FIT_NEAREST = 0
FIT_SEARCH = 1
FIT_FLOAT_MODE = 2
FIT_PLAIN_SEARCH = 3
_BF16_DROPPED_BITS = 16


@inlined
def _round_group(
    method: int,
    group: np.ndarray,
    size: int,
    bits: int,
    importance: np.ndarray,
    dropped_bits: int,
    room: np.ndarray,
    words: np.ndarray,
) -> tuple[Lanes, Lanes]:
    """Packs its codes into `words`, and returns its scale and bias."""
    top = np.float32((1 << bits) - 1)
    if method == FIT_FLOAT_MODE:
        scale = round_to_floats(group, size, bits, room)
        pack_group(room, size, splat(1.0), splat(0.0), bits, words)
        return scale, splat(0.0)
    if method == FIT_NEAREST:
        scale, bias = fit_nearest(group, size, top)
    else:
        if method == FIT_SEARCH:
            stress_quiet_columns(group, size, importance, room)
        scale, bias = fit_search(group, size, top, room if method == FIT_SEARCH else importance, dropped_bits)
    pack_group(group, size, scale, bias, bits, words)
    if method == FIT_SEARCH and bits <= MOST_BITS_FOR_GAIN:
        round_to_grid(group, size, top, scale, bias, room)
        return with_unit_gain(group, size, importance, room, scale, bias)
    return scale, bias


@kernel
def quantize_matrix(
    raw: np.ndarray,
    buffer: CodeBuffer,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    words: np.ndarray,
    tile: np.ndarray,
    room: np.ndarray,  # For one group.
    settings: np.ndarray,  # [outputs, 3]: bits, group size, and which fit
    importance: np.ndarray,  # [columns]
    band_codes: np.ndarray,  # [outputs, ...]: the band being worked on, one vector a word
    band_grids: np.ndarray,  # [outputs, 2, ...]: its scales and biases, one vector a group
    codes: np.ndarray,  # [outputs, ...]: the results, row by row
    grids: np.ndarray,  # [outputs, 2, ...]
    largest: np.ndarray,  # [LANES]: the largest magnitude of a source code
) -> None:
    """Decode each tile once, then fit and pack it for every output."""
    for row in range(0, buffer.rows, LANES):
        for first in range(0, buffer.columns, TILE_COLUMNS):
            seen = decode_tile(raw, buffer, scales, scale_offsets, row, first, words, tile)
            store(largest, 0, max(seen, load(largest, 0)))
            stop = min(first + TILE_COLUMNS, buffer.columns)
            for output in range(len(settings)):
                bits = settings[output, 0]
                size = settings[output, 1]
                method = settings[output, 2]
                for column in range(first, stop, size):
                    group = tile[(column - first) * LANES :]
                    packed = band_codes[output][column * bits // 32 * LANES :]
                    weights = importance[column:]
                    scale, bias = _round_group(method, group, size, bits, weights, buffer.dropped_bits, room, packed)
                    if buffer.dropped_bits == _BF16_DROPPED_BITS:  # A scale's code is a byte, which BF16 holds.
                        scale = shorten(scale, _BF16_DROPPED_BITS)
                        bias = shorten(bias, _BF16_DROPPED_BITS)
                    store(band_grids[output, 0], column // size * LANES, scale)
                    store(band_grids[output, 1], column // size * LANES, bias)
        for output in range(len(settings)):
            row_words = buffer.columns * settings[output, 0] // 32
            row_groups = buffer.columns // settings[output, 1]
            write_rows(band_codes[output], row_words, codes[output], row * row_words, row_words)
            for field in range(2):
                write_rows(band_grids[output, field], row_groups, grids[output, field], row * row_groups, row_groups)


@kernel
def decode_matrix(
    raw: np.ndarray,
    buffer: CodeBuffer,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    words: np.ndarray,
    tile: np.ndarray,
    values: np.ndarray,
    largest: np.ndarray,
) -> None:
    for row in range(0, buffer.rows, LANES):
        for first in range(0, buffer.columns, TILE_COLUMNS):
            seen = decode_tile(raw, buffer, scales, scale_offsets, row, first, words, tile)
            store(largest, 0, max(seen, load(largest, 0)))
            count = min(TILE_COLUMNS, buffer.columns - first)
            write_rows(tile, count, values, row * buffer.columns + first, buffer.columns)


@kernel
def dequantize_matrix(
    packed: np.ndarray,
    scales: np.ndarray,
    biases: np.ndarray,
    columns: int,
    bits: int,
    size: int,
    band: np.ndarray,
    tile: np.ndarray,
    values: np.ndarray,
) -> None:
    row_words = columns * bits // 32
    row_groups = columns // size
    for row in range(0, len(values) // columns, LANES):
        read_rows(packed, row * row_words, row_words, row_words, band)
        for first in range(0, columns, size):
            group = row * row_groups + first // size
            read_rows(scales, group, row_groups, 1, tile)
            scale = load(tile, 0)
            read_rows(biases, group, row_groups, 1, tile)
            bias = load(tile, 0)
            for column in range(size):
                code = unpack_code(band, first + column, bits)
                store(tile, column * LANES, fma(code, scale, bias))
            write_rows(tile, size, values, row * columns + first, columns)


@kernel
def compare_matrix(
    raw: np.ndarray,
    buffer: CodeBuffer,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    words: np.ndarray,
    tile: np.ndarray,
    packed: np.ndarray,
    grids: np.ndarray,  # [2, ...]: its scales and biases, row by row
    bits: int,
    size: int,
    band: np.ndarray,
    band_grids: np.ndarray,  # [2, ...]
    squares: np.ndarray,  # [2, rows]: the results, of each row's error and of the source's row itself
    largest: np.ndarray,
) -> None:
    row_words = buffer.columns * bits // 32
    row_groups = buffer.columns // size
    for row in range(0, buffer.rows, LANES):
        read_rows(packed, row * row_words, row_words, row_words, band)
        for field in range(2):
            read_rows(grids[field], row * row_groups, row_groups, row_groups, band_grids[field])
        error = splat(0.0)
        length = splat(0.0)
        for first in range(0, buffer.columns, TILE_COLUMNS):
            seen = decode_tile(raw, buffer, scales, scale_offsets, row, first, words, tile)
            store(largest, 0, max(seen, load(largest, 0)))
            for start in range(first, min(first + TILE_COLUMNS, buffer.columns), size):
                scale = load(band_grids[0], start // size * LANES)
                bias = load(band_grids[1], start // size * LANES)
                for column in range(start, start + size):
                    exact = load(tile, (column - first) * LANES)
                    difference = fma(unpack_code(band, column, bits), scale, bias) - exact
                    error = fma(difference, difference, error)
                    length = fma(exact, exact, length)
        store(squares[0], row, error)
        store(squares[1], row, length)

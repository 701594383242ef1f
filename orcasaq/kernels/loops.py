"""The compiled loops over a matrix, one band of 16 rows at a time. Arrays are flat and come from the caller."""

import numpy as np

from .fit import fit_nearest, fit_search
from .lanes import LANES, fma, kernel, load, splat, store
from .tiles import TILE_COLUMNS, Layout, decode_tile, pack_group, read_rows, shorten, unpack_code, write_rows

TILE = TILE_COLUMNS * LANES


@kernel
def quantize_matrix(
    raw: np.ndarray,
    layout: Layout,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    widths: np.ndarray,
    importance: np.ndarray,
    tile: np.ndarray,
    fitted: np.ndarray,
    bands: np.ndarray,
    packed: np.ndarray,
    grids: np.ndarray,
    largest: np.ndarray,
) -> None:
    """Decode each tile once, then fit and pack it at every width. With no `importance`, round as MLX does."""
    words = bands[len(widths)]
    for row in range(0, layout.rows, LANES):
        for first in range(0, layout.columns, TILE_COLUMNS):
            seen = decode_tile(raw, layout, scales, scale_offsets, row, first, words, tile)
            store(largest, 0, max(seen, load(largest, 0)))
            for target in range(len(widths)):
                bits, size = widths[target, 0], widths[target, 1]
                top = np.float32((1 << bits) - 1)
                for column in range(first, min(first + TILE_COLUMNS, layout.columns), size):
                    group = tile[(column - first) * LANES :]
                    # At 2 bits, every search tried lowered weight error and raised KL on some real model.
                    if len(importance) and bits > 2:
                        scale, bias = fit_search(group, size, top, importance[column:], layout.dropped_bits)
                    else:
                        scale, bias = fit_nearest(group, size, top)
                    pack_group(group, size, scale, bias, bits, bands[target], column * bits // 32 * LANES)
                    if layout.dropped_bits == 16:
                        scale, bias = shorten(scale, 16), shorten(bias, 16)
                    store(fitted[target, 0], column // size * LANES, scale)
                    store(fitted[target, 1], column // size * LANES, bias)
        for target in range(len(widths)):
            count = layout.columns * widths[target, 0] // 32
            write_rows(bands[target], 0, count, packed[target], row * count, count)
            groups = layout.columns // widths[target, 1]
            for field in range(2):
                write_rows(fitted[target, field], 0, groups, grids[target, field], row * groups, groups)


@kernel
def decode_matrix(
    raw: np.ndarray,
    layout: Layout,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    words: np.ndarray,
    tile: np.ndarray,
    values: np.ndarray,
    largest: np.ndarray,
) -> None:
    for row in range(0, layout.rows, LANES):
        for first in range(0, layout.columns, TILE_COLUMNS):
            seen = decode_tile(raw, layout, scales, scale_offsets, row, first, words, tile)
            store(largest, 0, max(seen, load(largest, 0)))
            count = min(TILE_COLUMNS, layout.columns - first)
            write_rows(tile, 0, count, values, row * layout.columns + first, layout.columns)


@kernel
def pack_matrix(
    codes: np.ndarray, columns: int, bits: int, unpacked: np.ndarray, band: np.ndarray, packed: np.ndarray
) -> None:
    count = columns * bits // 32
    for row in range(0, len(codes) // columns, LANES):
        read_rows(codes, row * columns, columns, columns, unpacked)
        pack_group(unpacked, columns, splat(1.0), splat(0.0), bits, band, 0)
        write_rows(band, 0, count, packed, row * count, count)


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
    count, groups = columns * bits // 32, columns // size
    for row in range(0, len(values) // columns, LANES):
        read_rows(packed, row * count, count, count, band)
        for first in range(0, columns, size):
            read_rows(scales, row * groups + first // size, groups, 1, tile)
            scale = load(tile, 0)
            read_rows(biases, row * groups + first // size, groups, 1, tile)
            bias = load(tile, 0)
            for column in range(size):
                store(tile, column * LANES, fma(unpack_code(band, first + column, bits), scale, bias))
            write_rows(tile, 0, size, values, row * columns + first, columns)

"""Moving data in and out of tiles. A tile holds columns of 16 rows, one vector a column, in L1 cache."""

from typing import NamedTuple

import numpy as np

from .lanes import LANES, Lanes, cast, inlined, load, load_widened, reinterpret, rint, splat, store, transpose

TILE_COLUMNS = 128  # The largest group, so no group spans two tiles.
VECTOR_BYTES = 4 * LANES


class Layout(NamedTuple):
    """Where a matrix's elements lie in a byte buffer, and which kind of float they are."""

    rows: int
    columns: int
    stride: int
    transposed: bool
    element_bits: int
    mantissa_bits: int
    dropped_bits: int  # The low bits of a float32 that the build's 16-bit floats lack.


@inlined
def shorten(value: Lanes, dropped_bits: int) -> Lanes:
    """Round to the nearest 16-bit float, ties to even."""
    bits = reinterpret(value)
    half = (1 << dropped_bits - 1) - 1
    return reinterpret((bits + half + (bits >> dropped_bits & 1)) & -(1 << dropped_bits))


@inlined
def _load_codes(raw: np.ndarray, layout: Layout, row: int, first: int, count: int, words: np.ndarray) -> int:
    """Fill `words` with one vector for each run of elements. Returns log2 of the elements in a word."""
    size = layout.element_bits // 8
    if not layout.transposed:
        start = row * layout.stride + first * size
        for offset in range(0, count * size, VECTOR_BYTES):
            transpose(raw, start + offset, layout.stride, words, offset // 4 * LANES, LANES)
        return 2 - size // 2
    for column in range(count):
        start = (first + column) * layout.stride + row * size
        if size == 1:
            store(words, column * LANES, load_widened(raw, start, 8))
        elif size == 2:
            store(words, column * LANES, load_widened(raw, start, 16))
        else:
            store(words, column * LANES, load_widened(raw, start, 32))
    return 0


@inlined
def decode_tile(
    raw: np.ndarray,
    layout: Layout,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    row: int,
    first: int,
    words: np.ndarray,
    tile: np.ndarray,
) -> Lanes:
    """Decode and scale one tile. Returns the largest magnitude code, from which NaN and infinity show."""
    count = min(TILE_COLUMNS, layout.columns - first)
    per_word = _load_codes(raw, layout, row, first, count, words)
    exponent_bits = layout.element_bits - layout.mantissa_bits - 1
    bias = (1 << exponent_bits - 1) - 1
    smallest_normal = reinterpret(splat(128 - bias << 23 if exponent_bits < 8 else 0))
    largest = splat(0)
    for column in range(count):
        position = column & (1 << per_word) - 1
        code = load(words, (column >> per_word) * LANES) << 32 - (position + 1) * layout.element_bits
        magnitude = code & (1 << 31) - (1 << 32 - layout.element_bits)
        largest = max(largest, magnitude)
        normal = reinterpret((magnitude >> 8 - exponent_bits) + (127 - bias << 23))
        # Right for subnormal codes too, without the float32 subnormals that stall some CPUs.
        value = min(normal, normal + normal - smallest_normal)
        value = reinterpret(reinterpret(value) | code & -(1 << 31))
        value = value * load(scales, scale_offsets[first + column] + row)
        store(tile, column * LANES, shorten(value, layout.dropped_bits))
    return largest


@inlined
def pack_group(group: np.ndarray, size: int, scale: Lanes, bias: Lanes, bits: int, band: np.ndarray, at: int) -> None:
    """Round to the grid, and append the codes to `band` as MLX packs them: one bit stream, low bits first."""
    word, filled = splat(0), 0
    for column in range(size):
        position = (load(group, column * LANES) - bias) / scale
        code = cast(min(max(rint(position), 0.0), (1 << bits) - 1))
        word = word | code << filled
        filled += bits
        if filled >= 32:
            store(band, at, word)
            at += LANES
            filled -= 32
            word = code >> bits - filled


@inlined
def unpack_code(band: np.ndarray, column: int, bits: int) -> Lanes:
    at, shift = (column * bits >> 5) * LANES, column * bits & 31
    code = load(band, at) >> shift
    if shift + bits > 32:
        code = code | load(band, at + LANES) << 32 - shift
    return cast(code & (1 << bits) - 1)


@inlined
def write_rows(band: np.ndarray, at: int, count: int, matrix: np.ndarray, start: int, stride: int) -> None:
    """Write `count` vectors of `band` as columns of 16 rows of `matrix`."""
    whole = count & -LANES
    for column in range(0, whole, LANES):
        transpose(band, at + column * LANES, LANES, matrix, start + column, stride)
    for column in range(whole, count):
        for lane in range(LANES):
            matrix[start + lane * stride + column] = band[at + column * LANES + lane]


@inlined
def read_rows(matrix: np.ndarray, start: int, stride: int, count: int, band: np.ndarray) -> None:
    whole = count & -LANES
    for column in range(0, whole, LANES):
        transpose(matrix, start + column, stride, band, column * LANES, LANES)
    for column in range(whole, count):
        for lane in range(LANES):
            band[column * LANES + lane] = matrix[start + lane * stride + column]

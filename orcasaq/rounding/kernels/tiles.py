"""Moving data in and out of tiles. A tile holds columns of 16 rows, one vector a column, in L1 cache."""

from typing import NamedTuple

import numpy as np

from .compiling import inlined
from .lanes import LANES, Lanes, cast, load, load_widened, reinterpret, rint, splat, store, transpose

TILE_COLUMNS = 128  # The largest group, so no group spans two tiles.
TILE_SIZE = TILE_COLUMNS * LANES
VECTOR_BYTES = 4 * LANES

SIGNED = -1  # Two's complement.
OFFSET = -2  # The value plus half the range.

_WORD_BITS = 32
_SIGN_MASK = -(1 << 31)
_F32_EXPONENT_BITS = 8
F32_MANTISSA_BITS = 23
F32_BIAS = 127


class CodeBuffer(NamedTuple):
    """Where a matrix's elements lie in a byte buffer, and which kind of number they are."""

    rows: int
    columns: int
    stride: int
    transposed: bool
    element_bits: int
    mantissa_bits: int  # Or SIGNED or OFFSET, for integers.
    dropped_bits: int  # The low bits of a float32 that the decoded values lack.


@inlined
def shorten(value: Lanes, dropped_bits: int) -> Lanes:
    """Round to the nearest float with a shorter mantissa, ties to even."""
    bits = reinterpret(value)
    just_under_half = (1 << (dropped_bits - 1)) - 1
    is_odd = (bits >> dropped_bits) & 1
    kept_mask = -(1 << dropped_bits)
    return reinterpret((bits + just_under_half + is_odd) & kept_mask)


@inlined
def _load_codes(raw: np.ndarray, buffer: CodeBuffer, row: int, first: int, count: int, words: np.ndarray) -> int:
    """Fill `words` with one vector for each run of elements. Returns log2 of the elements in a word."""
    size = buffer.element_bits // 8
    if not buffer.transposed:
        start = row * buffer.stride + first * buffer.element_bits // 8
        for offset in range(0, count * buffer.element_bits // 8, VECTOR_BYTES):
            transpose(raw, start + offset, buffer.stride, words, offset // 4 * LANES, LANES)
        return 2 - size // 2 if size else 3
    for column in range(count):
        start = (first + column) * buffer.stride + row * size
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
    buffer: CodeBuffer,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    row: int,
    first: int,
    words: np.ndarray,
    tile: np.ndarray,
) -> Lanes:
    """Decode and scale one tile. Returns the largest magnitude of a code, from which NaN and infinity show."""
    count = min(TILE_COLUMNS, buffer.columns - first)
    log2_per_word = _load_codes(raw, buffer, row, first, count, words)
    if buffer.mantissa_bits < 0:
        _decode_integers(buffer, words, log2_per_word, count, scales[row:], scale_offsets[first:], tile)
        return splat(0)
    return _decode_floats(buffer, words, log2_per_word, count, scales[row:], scale_offsets[first:], tile)


@inlined
def _code_at_the_top(words: np.ndarray, log2_per_word: int, column: int, element_bits: int) -> Lanes:
    """Of a word. Earlier codes are left below it."""
    word = load(words, (column >> log2_per_word) * LANES)
    place_in_word = column & ((1 << log2_per_word) - 1)
    return word << (_WORD_BITS - (place_in_word + 1) * element_bits)


@inlined
def _store_decoded(tile: np.ndarray, column: int, value: Lanes, dropped_bits: int) -> None:
    store(tile, column * LANES, shorten(value, dropped_bits) if dropped_bits else value)


@inlined
def _decode_integers(
    buffer: CodeBuffer,
    words: np.ndarray,
    log2_per_word: int,
    count: int,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    tile: np.ndarray,
) -> None:
    half_range = 1 << (buffer.element_bits - 1)
    to_offset_form = _SIGN_MASK if buffer.mantissa_bits == SIGNED else 0  # Adding it flips the top bit.
    for column in range(count):
        code = _code_at_the_top(words, log2_per_word, column, buffer.element_bits) + to_offset_form
        value = cast(code >> (_WORD_BITS - buffer.element_bits)) - half_range
        _store_decoded(tile, column, value * load(scales, scale_offsets[column]), buffer.dropped_bits)


@inlined
def _decode_floats(
    buffer: CodeBuffer,
    words: np.ndarray,
    log2_per_word: int,
    count: int,
    scales: np.ndarray,
    scale_offsets: np.ndarray,
    tile: np.ndarray,
) -> Lanes:
    """A code's exponent and mantissa slide down from the top of a word to where float32 has them:

    e4m3 at the top   s eeee mmm 000000000000000000000000
    float32           s 0000eeee mmm00000000000000000000    plus the difference of the exponents' biases
    """
    exponent_bits = buffer.element_bits - buffer.mantissa_bits - 1
    bias = (1 << (exponent_bits - 1)) - 1
    rebias = (F32_BIAS - bias) << F32_MANTISSA_BITS
    magnitude_mask = (1 << 31) - (1 << (_WORD_BITS - buffer.element_bits))
    # A code with float32's own exponent needs no help with subnormals.
    smallest_normal_bits = rebias + (1 << F32_MANTISSA_BITS) if exponent_bits < _F32_EXPONENT_BITS else 0
    smallest_normal = reinterpret(splat(smallest_normal_bits))
    largest = splat(0)
    for column in range(count):
        code = _code_at_the_top(words, log2_per_word, column, buffer.element_bits)
        magnitude = code & magnitude_mask
        largest = max(largest, magnitude)
        as_normal = reinterpret((magnitude >> (_F32_EXPONENT_BITS - exponent_bits)) + rebias)
        # Right for subnormal codes too, without the float32 subnormals that stall some CPUs.
        value = min(as_normal, as_normal + as_normal - smallest_normal)
        value = reinterpret(reinterpret(value) | (code & _SIGN_MASK))
        _store_decoded(tile, column, value * load(scales, scale_offsets[column]), buffer.dropped_bits)
    return largest


@inlined
def pack_group(group: np.ndarray, size: int, scale: Lanes, bias: Lanes, bits: int, band: np.ndarray) -> None:
    """Round to the grid, and put the codes in `band` as MLX packs them: one bit stream, low bits first.

    At 5 bits, the seventh code is split between two words:

        word 0   gg fffff eeeee ddddd ccccc bbbbb aaaaa
        word 1                        ... iiiii hhhhh ggg
    """
    top = (1 << bits) - 1
    word = splat(0)
    filled = 0
    at = 0
    for column in range(size):
        position = (load(group, column * LANES) - bias) / scale
        code = cast(min(max(rint(position), 0.0), top))
        word = word | (code << filled)
        filled += bits
        if filled >= _WORD_BITS:
            store(band, at, word)
            at += LANES
            filled -= _WORD_BITS
            bits_stored = bits - filled
            word = code >> bits_stored


@inlined
def unpack_code(band: np.ndarray, column: int, bits: int) -> Lanes:
    first_bit = column * bits
    at = (first_bit >> 5) * LANES
    shift = first_bit & (_WORD_BITS - 1)
    code = load(band, at) >> shift
    if shift + bits > _WORD_BITS:
        code = code | (load(band, at + LANES) << (_WORD_BITS - shift))
    code_mask = (1 << bits) - 1
    return cast(code & code_mask)


@inlined
def write_rows(band: np.ndarray, count: int, matrix: np.ndarray, start: int, stride: int) -> None:
    """Write `count` vectors of `band` as columns of 16 rows of `matrix`."""
    in_whole_blocks = count & -LANES
    for column in range(0, in_whole_blocks, LANES):
        transpose(band, column * LANES, LANES, matrix, start + column, stride)
    for column in range(in_whole_blocks, count):
        for lane in range(LANES):
            matrix[start + lane * stride + column] = band[column * LANES + lane]


@inlined
def read_rows(matrix: np.ndarray, start: int, stride: int, count: int, band: np.ndarray) -> None:
    """Read `count` columns of 16 rows of `matrix` as vectors of `band`."""
    in_whole_blocks = count & -LANES
    for column in range(0, in_whole_blocks, LANES):
        transpose(matrix, start + column, stride, band, column * LANES, LANES)
    for column in range(in_whole_blocks, count):
        for lane in range(LANES):
            band[column * LANES + lane] = matrix[start + lane * stride + column]

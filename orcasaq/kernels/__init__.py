"""Decode, quantize and dequantize matrices. Every function releases the GIL while it works."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ..formats import GROUP_SIZES, Encoded, NotFinite, Packed, Width, scale_dtype
from . import loops
from .lanes import LANES
from .loops import TILE
from .tiles import VECTOR_BYTES, Layout

# Mantissa bits, and the largest finite code moved to the top of a 32-bit word.
_FLOAT_FACTS = {
    "F8_E4M3": (3, 0x7E000000),
    "F8_E5M2": (2, 0x7B000000),
    "F16": (10, 0x7BFF0000),
    "BF16": (7, 0x7F7F0000),
    "F32": (23, 0x7F7FFFFF),
}


def quantize(matrix: Encoded, widths: Sequence[Width], importance: np.ndarray | None = None) -> list[Packed]:
    """Round as `mx.quantize` does or, given each column's importance, search for the best grid."""
    rows, columns = matrix.codes.shape
    padded = _round_up(rows, LANES)
    packed = np.empty((len(widths), padded * columns * max(width.bits for width in widths) // 32), np.uint32)
    grids = np.empty((len(widths), 2, padded * columns // min(GROUP_SIZES)), np.float32)
    bands = _aligned((len(widths) + 1, max(TILE, columns // 4 * LANES)), np.uint32)
    largest = np.zeros(LANES, np.uint32)
    weighting = np.empty(0, np.float32) if importance is None else np.ascontiguousarray(importance, np.float32)
    tile = _aligned((TILE,), np.float32)
    band_grids = _aligned((len(widths), 2, LANES * columns // min(GROUP_SIZES)), np.float32)
    loops.quantize_matrix(
        *_arguments(matrix), np.array(widths), weighting, tile, band_grids, bands, packed, grids, largest
    )
    _check_codes(largest, matrix.dtype)
    results = []
    for words, grid, (bits, size) in zip(packed, grids, widths):
        fitted = grid[:, : rows * columns // size]
        if matrix.dtype == "F16":  # The loop rounds only to BF16, as F16 has subnormals to mind.
            fitted = fitted.astype(np.float16).astype(np.float32)
        if not np.isfinite(fitted).all():
            raise NotFinite("values too large for 16-bit floats")
        scales, biases = fitted.reshape(2, rows, -1)
        results.append(Packed(words[: rows * columns * bits // 32].reshape(rows, -1), scales, biases))
    return results


def decode(matrix: Encoded) -> np.ndarray:
    """The float32 values that `quantize` works from: scaled, then rounded to the build's 16-bit floats."""
    rows, columns = matrix.codes.shape
    values = _aligned((_round_up(rows, LANES), columns), np.float32)
    largest = np.zeros(LANES, np.uint32)
    words, tile = _aligned((TILE,), np.uint32), _aligned((TILE,), np.float32)
    loops.decode_matrix(*_arguments(matrix), words, tile, values.ravel(), largest)
    _check_codes(largest, matrix.dtype)
    return values[:rows]


def pack(codes: np.ndarray, bits: int) -> np.ndarray:
    rows, columns = codes.shape
    packed = np.empty((_round_up(rows, LANES), columns * bits // 32), np.uint32)
    unpacked, band = _aligned((columns * LANES,), np.float32), _aligned((columns * LANES,), np.uint32)
    loops.pack_matrix(_whole_bands(codes, np.float32), columns, bits, unpacked, band, packed.ravel())
    return packed[:rows]


def dequantize(packed: Packed, width: Width) -> np.ndarray:
    rows, columns = len(packed.weight), packed.scales.shape[1] * width.group_size
    values = _aligned((_round_up(rows, LANES), columns), np.float32)
    parts = map(_whole_bands, packed, (np.uint32, np.float32, np.float32))
    band, tile = _aligned((columns * LANES,), np.uint32), _aligned((TILE,), np.float32)
    loops.dequantize_matrix(*parts, columns, *width, band, tile, values.ravel())
    return values[:rows]


def _arguments(matrix: Encoded) -> tuple[np.ndarray, Layout, np.ndarray, np.ndarray]:
    codes, size = matrix.codes, matrix.codes.itemsize
    rows, columns = codes.shape
    transposed = not codes.flags.c_contiguous and codes.strides[0] == size
    stored = (codes.T if transposed else codes).view(f"u{size}")
    # The loops read whole vectors, so ragged edges are padded with zeros.
    multiples = (1, LANES) if transposed else (LANES, VECTOR_BYTES // size)
    stored = np.ascontiguousarray(_pad(stored, *multiples)).view(np.uint8)
    raw = stored.ravel()
    raw.flags.writeable = False  # numba would compile once more for writable input.
    dropped_bits = 23 - _FLOAT_FACTS[scale_dtype(matrix.dtype)][0]
    layout = Layout(rows, columns, stored.shape[1], transposed, 8 * size, _FLOAT_FACTS[matrix.dtype][0], dropped_bits)
    scales = _pad(matrix.scales, 1, LANES)
    return raw, layout, scales.ravel(), matrix.blocks * scales.shape[1]


def _check_codes(largest: np.ndarray, dtype: str) -> None:
    if largest.max() > _FLOAT_FACTS[dtype][1]:
        raise NotFinite("NaN or infinite values")


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _pad(matrix: np.ndarray, *multiples: int) -> np.ndarray:
    missing = [-length % multiple for length, multiple in zip(matrix.shape, multiples)]
    return np.pad(matrix, [(0, count) for count in missing]) if any(missing) else matrix


def _whole_bands(matrix: np.ndarray, dtype: type) -> np.ndarray:
    flat = _pad(np.asarray(matrix, dtype), LANES, 1).ravel()
    flat.flags.writeable = False
    return flat


def _aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """A vector that straddles two cache lines takes twice as long to store."""
    count = prod(shape)
    buffer: np.ndarray = np.empty(count + LANES, dtype)
    skip = -buffer.__array_interface__["data"][0] % VECTOR_BYTES // 4
    return buffer[skip : skip + count].reshape(shape)

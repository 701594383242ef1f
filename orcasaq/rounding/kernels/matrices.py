"""Decode, quantize and dequantize matrices. Every function releases the GIL while it works."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ...formats.dtypes import NotFinite, ceil_div
from ...formats.encoded import FP4, FP4_IN_A_BYTE, INT4, NIBBLES, Encoded
from ...formats.quant import FLOAT_MODES, Affine, Packed, Quant
from ..methods import Quantize, Rounding
from . import loops
from .lanes import LANES
from .tiles import OFFSET, SIGNED, TILE_SIZE, VECTOR_BYTES, CodeBuffer

_FITS = {Rounding.NEAREST: loops.FIT_NEAREST, Rounding.SEARCH: loops.FIT_SEARCH}


class Distance(NamedTuple):
    """Euclidean lengths."""

    error: float
    length: float  # Of the source's matrix.


class _CodeFormat(NamedTuple):
    mantissa_bits: int
    largest_finite: int = 0x7FFFFFFF  # Its bits, moved to the top of a 32-bit word.


_CODE_FORMATS = {
    FP4: _CodeFormat(1),
    FP4_IN_A_BYTE: _CodeFormat(5),
    INT4: _CodeFormat(OFFSET),
    "U8": _CodeFormat(OFFSET),
    "I8": _CodeFormat(SIGNED),
    "F8_E4M3": _CodeFormat(3, 0x7E000000),
    "F8_E5M2": _CodeFormat(2, 0x7B000000),
    "F16": _CodeFormat(10, 0x7BFF0000),
    "BF16": _CodeFormat(7, 0x7F7F0000),
    "F32": _CodeFormat(23, 0x7F7FFFFF),
}


def quantize(
    matrix: Encoded, actions: Sequence[Quantize], importance: np.ndarray | None = None, plainly: bool = False
) -> list[Packed]:
    """One result for each action, which all have one dtype. Without `importance`, every column counts the same.

    With `plainly`, a search minds only the weighted error, as it did for builds of format 1.
    """
    rows, columns = matrix.shape
    dtype = actions[0].dtype
    if importance is None:
        importance = np.ones(columns, np.float32)
    settings = np.array([(each.quant.bits, each.quant.group_size, _fit_of(each, plainly)) for each in actions])
    most_words = max(action.quant.words(columns) for action in actions)
    most_groups = max(action.quant.groups(columns) for action in actions)
    padded_rows = _whole_bands(rows)
    codes = np.empty((len(actions), padded_rows * most_words), np.uint32)
    grids = np.empty((len(actions), 2, padded_rows * most_groups), np.float32)
    largest = np.zeros(LANES, np.uint32)
    loops.quantize_matrix(
        *_source_arguments(matrix, dtype),
        aligned((TILE_SIZE,), np.float32),
        settings,
        np.ascontiguousarray(importance, np.float32),
        aligned((len(actions), LANES * most_words), np.uint32),
        aligned((len(actions), 2, LANES * most_groups), np.float32),
        codes,
        grids,
        largest,
    )
    _check_codes(largest, matrix.dtype)
    results = []
    for action, its_codes, its_grids in zip(actions, codes, grids):
        weight = its_codes[: rows * action.quant.words(columns)].reshape(rows, -1)
        fitted = its_grids[:, : rows * action.quant.groups(columns)]
        scales, biases = as_16_bits(fitted, dtype).reshape(2, rows, -1)
        results.append(
            Packed(weight, scales, biases) if action.quant.is_affine else Packed(weight, scales.astype(np.uint8))
        )
    return results


def decode(matrix: Encoded, dtype: str, out: np.ndarray | None = None) -> np.ndarray:
    """The float32 values that `quantize` works from: scaled, then rounded to the precision of `dtype`."""
    rows, columns = matrix.shape
    values = _room_for(rows, columns, out)
    largest = np.zeros(LANES, np.uint32)
    loops.decode_matrix(*_source_arguments(matrix, dtype), values.ravel(), largest)
    _check_codes(largest, matrix.dtype)
    return _first_rows(values, rows, out)


def dequantize(packed: Packed, quant: Quant, out: np.ndarray | None = None) -> np.ndarray:
    if packed.biases is None:
        return decode(as_encoded(packed, quant), "F32", out)
    rows, groups = packed.scales.shape
    columns = groups * quant.group_size
    values = _room_for(rows, columns, out)
    loops.dequantize_matrix(
        _flat_bands(packed.weight, np.uint32),
        _flat_bands(packed.scales, np.float32),
        _flat_bands(packed.biases, np.float32),
        columns,
        quant.bits,
        quant.group_size,
        aligned((columns * LANES,), np.uint32),
        aligned((TILE_SIZE,), np.float32),
        values.ravel(),
    )
    return _first_rows(values, rows, out)


def compare(matrix: Encoded, dtype: str, rounded: Affine | Encoded) -> Distance:
    """How far `rounded` is from what `decode` gives. An affine matrix is never expanded."""
    if isinstance(rounded, Encoded):
        exact = decode(matrix, dtype)
        return Distance(float(np.linalg.norm(decode(rounded, "F32") - exact)), float(np.linalg.norm(exact)))
    packed, quant = rounded
    assert packed.biases is not None
    rows, columns = matrix.shape
    squares = np.empty((2, _whole_bands(rows)), np.float32)
    largest = np.zeros(LANES, np.uint32)
    loops.compare_matrix(
        *_source_arguments(matrix, dtype),
        _flat_bands(packed.weight, np.uint32),
        np.stack([_flat_bands(packed.scales, np.float32), _flat_bands(packed.biases, np.float32)]),
        quant.bits,
        quant.group_size,
        aligned((quant.words(columns) * LANES,), np.uint32),
        aligned((2, quant.groups(columns) * LANES), np.float32),
        squares,
        largest,
    )
    _check_codes(largest, matrix.dtype)
    error, length = np.sqrt(squares[:, :rows].sum(axis=1, dtype=np.float64))
    return Distance(float(error), float(length))


def as_encoded(packed: Packed, quant: Quant) -> Encoded:
    """A matrix in a float mode is stored just as a release would store it."""
    mode = FLOAT_MODES[quant.mode]
    columns = packed.scales.shape[1] * quant.group_size
    scales = mode.scale_values.take(packed.scales.T)
    return Encoded(packed.weight.view(np.uint8), mode.code_dtype, scales, np.arange(columns) // quant.group_size)


def as_16_bits(grids: np.ndarray, dtype: str) -> np.ndarray:
    """Scales or biases from a loop. Those round only to BF16, as F16 has subnormals to mind."""
    if dtype == "F16":
        with np.errstate(over="ignore"):
            grids = grids.astype(np.float16).astype(np.float32)
    if not np.isfinite(grids).all():
        raise NotFinite("values too large for 16-bit floats")
    return grids


def dropped_bits(dtype: str) -> int:
    """Of a float32's mantissa."""
    return _CODE_FORMATS["F32"].mantissa_bits - _CODE_FORMATS[dtype].mantissa_bits


def _fit_of(action: Quantize, plainly: bool) -> int:
    if not action.quant.is_affine:
        return loops.FIT_FLOAT_MODE
    return loops.FIT_PLAIN_SEARCH if plainly and action.rounding is Rounding.SEARCH else _FITS[action.rounding]


def _source_arguments(matrix: Encoded, dtype: str) -> tuple[object, ...]:
    """The first arguments of the loops that decode: the codes, their scales, and room for one tile."""
    codes = matrix.codes
    size = codes.itemsize
    is_nibbles = matrix.dtype in NIBBLES
    transposed = not is_nibbles and not codes.flags.c_contiguous and codes.strides[0] == size
    # The loops read whole vectors, so ragged edges are padded with zeros.
    if transposed:
        stored = _pad(codes.T.view(f"u{size}"), 1, LANES)
    else:
        stored = _pad(codes.view(f"u{size}"), LANES, VECTOR_BYTES // size)
    stored = np.ascontiguousarray(stored).view(np.uint8)
    buffer = CodeBuffer(
        rows=codes.shape[0],
        columns=matrix.shape[1],
        stride=stored.shape[1],
        transposed=transposed,
        element_bits=4 if is_nibbles else 8 * size,
        mantissa_bits=_CODE_FORMATS[matrix.dtype].mantissa_bits,
        dropped_bits=dropped_bits(dtype),
    )
    scales = _pad(matrix.scales, 1, LANES)
    scale_offsets = matrix.blocks * scales.shape[1]
    words, tile = aligned((2, TILE_SIZE), np.uint32)
    return _read_only(stored.ravel()), buffer, scales.ravel(), scale_offsets, words, tile.view(np.float32)


def _check_codes(largest: np.ndarray, dtype: str) -> None:
    if largest.max() > _CODE_FORMATS[dtype].largest_finite:
        raise NotFinite("NaN or infinite values")


def _room_for(rows: int, columns: int, out: np.ndarray | None) -> np.ndarray:
    """The loops write whole bands."""
    if out is not None and rows == _whole_bands(rows):
        return out
    return aligned((_whole_bands(rows), columns), np.float32)


def _first_rows(values: np.ndarray, rows: int, out: np.ndarray | None) -> np.ndarray:
    if out is None:
        return values[:rows]
    if values is not out:
        out[:] = values[:rows]
    return out


def _whole_bands(rows: int) -> int:
    return ceil_div(rows, LANES) * LANES


def _pad(matrix: np.ndarray, row_multiple: int, column_multiple: int) -> np.ndarray:
    missing_rows = -matrix.shape[0] % row_multiple
    missing_columns = -matrix.shape[1] % column_multiple
    if missing_rows or missing_columns:
        return np.pad(matrix, [(0, missing_rows), (0, missing_columns)])
    return matrix


def _flat_bands(matrix: np.ndarray, dtype: type) -> np.ndarray:
    padded = _pad(np.asarray(matrix, dtype), LANES, 1)
    return _read_only(padded.ravel())


def _read_only(view: np.ndarray) -> np.ndarray:
    """numba would compile once for writable input, and once more for bytes read from a file."""
    view.flags.writeable = False
    return view


def aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Of 32-bit elements. A vector that straddles two cache lines takes twice as long to store."""
    count = prod(shape)
    buffer: np.ndarray = np.empty(count + LANES, dtype)
    skipped = (-buffer.ctypes.data % VECTOR_BYTES) // 4
    return buffer[skipped : skipped + count].reshape(shape)

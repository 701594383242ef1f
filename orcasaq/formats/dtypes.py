"""Element types, under their safetensors names."""

import numpy as np

# Floats that numpy lacks are held as their bits. ml_dtypes has them, but takes 0.4 s to import.
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "U16": np.dtype(np.uint16),
    "I16": np.dtype(np.int16),
    "U32": np.dtype(np.uint32),
    "I32": np.dtype(np.int32),
    "U64": np.dtype(np.uint64),
    "I64": np.dtype(np.int64),
    "F8_E4M3": np.dtype(np.uint8),
    "F8_E5M2": np.dtype(np.uint8),
    "F8_E8M0": np.dtype(np.uint8),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(np.uint16),
    "F32": np.dtype(np.float32),
}
FP8 = ("F8_E4M3", "F8_E5M2")
FLOATS = ("BF16", "F16", "F32")
DTYPE_NAMES = {"F16": "float16", "BF16": "bfloat16"}  # In configs and on the command line.

# The bits of infinity. Those of every NaN are larger, leaving the sign aside.
_INFINITY = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}


class NotFinite(ValueError):
    """A matrix holds NaN or infinity, or would once it is scaled."""


def widen(values: np.ndarray, dtype: str) -> np.ndarray:
    """Stored numbers as float32."""
    if dtype == "BF16":
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32)


def narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    """float32 values that `dtype` holds exactly, as stored numbers."""
    if dtype == "BF16":
        upper_halves = values.view(np.uint16)[..., 1::2]
        return np.ascontiguousarray(upper_halves)
    return values.astype(DTYPES[dtype])


def round_to(values: np.ndarray, dtype: str) -> np.ndarray:
    """Any float32 values as stored numbers: the nearest, with ties to even. Those too large become infinite."""
    if dtype == "BF16":
        bits = values.view(np.uint32)
        is_odd = (bits >> 16) & 1
        return ((bits + 0x7FFF + is_odd) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        return values.astype(DTYPES[dtype])


def are_finite(values: np.ndarray, dtype: str) -> bool:
    """Two maxima over the stored bits, which is several times as fast as widening them."""
    size = values.itemsize
    sign = 1 << (8 * size - 1)
    largest_positive = values.view(f"i{size}").max()
    largest_negative = values.view(f"u{size}").max()
    return bool(largest_positive < _INFINITY[dtype] and largest_negative < sign + _INFINITY[dtype])


def ceil_div(count: int, block: int) -> int:
    """How many blocks it takes to cover `count`."""
    return -(-count // block)

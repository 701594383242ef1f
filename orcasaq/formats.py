"""The number formats of releases and builds."""

from typing import NamedTuple

import numpy as np

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)

# Floats that numpy lacks are held as their bits. ml_dtypes has them, but takes 0.4 s to import.
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(kind)
    for name, kind in {
        "BOOL": np.bool_,
        "U8": np.uint8,
        "I8": np.int8,
        "U16": np.uint16,
        "I16": np.int16,
        "U32": np.uint32,
        "I32": np.int32,
        "U64": np.uint64,
        "I64": np.int64,
        "F8_E4M3": np.uint8,
        "F8_E5M2": np.uint8,
        "F8_E8M0": np.uint8,
        "F16": np.float16,
        "BF16": np.uint16,
        "F32": np.float32,
    }.items()
}
FP8 = ("F8_E4M3", "F8_E5M2")
FLOATS = ("BF16", "F16", "F32")


class Width(NamedTuple):
    bits: int
    group_size: int

    def nbytes(self, weights: int) -> int:
        """The packed codes, and a 16-bit scale and bias for each group."""
        return weights * self.bits // 8 + weights // self.group_size * 4

    def __str__(self) -> str:
        return f"{self.bits}-bit g{self.group_size}"


class Encoded(NamedTuple):
    """A matrix as a release stores it. Element [r, c] stands for codes[r, c] * scales[blocks[c], r]."""

    codes: np.ndarray
    dtype: str
    scales: np.ndarray
    blocks: np.ndarray

    @classmethod
    def unscaled(cls, values: np.ndarray, dtype: str = "F32") -> "Encoded":
        rows, columns = values.shape
        return cls(values, dtype, np.ones((1, rows), np.float32), np.zeros(columns, np.int64))


class NotFinite(ValueError):
    pass


class Packed(NamedTuple):
    """A matrix in MLX's affine format. The fields are named as the tensors of a module are.

    Scales and biases are float32 arrays of values that the build's 16-bit floats hold exactly.
    """

    weight: np.ndarray
    scales: np.ndarray
    biases: np.ndarray


def scale_dtype(source_dtype: str) -> str:
    """Scales match the model's other floats: mixing F16 and BF16 makes MLX compute in float32."""
    return "F16" if source_dtype == "F16" else "BF16"


def widen(values: np.ndarray, dtype: str) -> np.ndarray:
    """Stored numbers as float32."""
    if dtype == "BF16":
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32)


def narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    """float32 as stored numbers. Values bound for BF16 must be rounded to it already."""
    if dtype == "BF16":
        return np.ascontiguousarray(values.view(np.uint16)[..., 1::2])
    return values.astype(DTYPES[dtype])

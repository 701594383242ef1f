"""The one form in which every source encoding reaches the kernels."""

from typing import NamedTuple

import numpy as np

# Two to a byte, the earlier one in the low half. An INT4 code is its value plus 8.
FP4 = "F4_E2M1"
INT4 = "INT4"
NIBBLES = (FP4, INT4)
# An FP4 code in the high half of a byte of its own.
FP4_IN_A_BYTE = "F8_E2M5"

_ALL_BYTES = np.arange(256)
_E4M3_EXPONENTS = (_ALL_BYTES >> 3) & 0b1111
_E4M3_FRACTIONS = (_ALL_BYTES & 0b111) / 8
_E4M3_MAGNITUDES = np.where(_E4M3_EXPONENTS, (1 + _E4M3_FRACTIONS) * 2.0 ** (_E4M3_EXPONENTS - 7), _E4M3_FRACTIONS / 64)
_E4M3_MAGNITUDES[[0x7F, 0xFF]] = np.nan
_FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
# What each byte means as a scale.
E4M3_VALUES = np.where(_ALL_BYTES & 0x80, -_E4M3_MAGNITUDES, _E4M3_MAGNITUDES).astype(np.float32)
E8M0_VALUES = np.append(2.0 ** (_ALL_BYTES[:-1] - 127), np.nan).astype(np.float32)


class Encoded(NamedTuple):
    """A matrix as a release stores it. Element [r, c] stands for its code's value times scales[blocks[c], r]."""

    codes: np.ndarray  # [rows, columns], or half as many columns of nibbles
    dtype: str
    scales: np.ndarray  # [blocks, rows], float32
    blocks: np.ndarray  # [columns]

    @classmethod
    def unscaled(cls, values: np.ndarray, dtype: str = "F32") -> Encoded:
        rows, columns = values.shape
        return cls(values, dtype, np.ones((1, rows), np.float32), np.zeros(columns, np.int64))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), len(self.blocks)

    def first_rows(self, count: int) -> Encoded:
        return self._replace(codes=self.codes[:count], scales=self.scales[:, :count])


def values_by_byte(dtype: str) -> np.ndarray:
    """What each byte of such codes stands for before it is scaled: one value, or two for nibbles."""
    low = _ALL_BYTES & 0x0F
    high = _ALL_BYTES >> 4
    tables: dict[str, list[np.ndarray]] = {
        "F8_E4M3": [E4M3_VALUES],
        "F8_E5M2": [(_ALL_BYTES << 8).astype(np.uint16).view(np.float16)],
        "I8": [_ALL_BYTES.astype(np.int8)],
        "U8": [_ALL_BYTES - 128],
        INT4: [low - 8, high - 8],
        FP4: [_FP4_VALUES[low], _FP4_VALUES[high]],
        FP4_IN_A_BYTE: [_FP4_VALUES[high]],
    }
    return np.stack(tables[dtype], axis=1).astype(np.float32)


def one_to_a_byte(nibbles: np.ndarray, dtype: str) -> tuple[np.ndarray, str]:
    """Rows of nibbles as bytes with the same values, so that columns can be picked or turned; and their new type."""
    codes = np.stack([nibbles & 0x0F, nibbles >> 4], axis=-1).reshape(len(nibbles), -1)
    if dtype == FP4:
        return codes << 4, FP4_IN_A_BYTE
    return codes.view(np.int8) - 8, "I8"

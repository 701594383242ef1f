"""The one form in which every source encoding reaches the kernels."""

from typing import NamedTuple

import numpy as np


class Encoded(NamedTuple):
    """A matrix as a release stores it. Element [r, c] stands for codes[r, c] * scales[blocks[c], r]."""

    codes: np.ndarray  # [rows, columns]
    dtype: str
    scales: np.ndarray  # [blocks, rows], float32
    blocks: np.ndarray  # [columns]

    @classmethod
    def unscaled(cls, values: np.ndarray, dtype: str = "F32") -> "Encoded":
        rows, columns = values.shape
        return cls(values, dtype, np.ones((1, rows), np.float32), np.zeros(columns, np.int64))

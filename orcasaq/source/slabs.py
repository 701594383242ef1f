"""Rectangles of source weights: where their bytes lie, and how they reach the kernel."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from ..formats.dtypes import DTYPES
from ..formats.encoded import Encoded
from ..formats.safetensors import Read, Span
from .encodings.scales import check_scales
from .encodings.weight import Weight

SLAB_BYTES = 1 << 21  # Stays in cache between the read and the kernel.
_BAND_ROWS = 16  # The kernels take this many rows at once.


class Slab(NamedTuple):
    """Rows and columns of a weight whose leading axes are flattened into rows. A scaled slab lies within one matrix."""

    weight: Weight
    rows: range
    columns: range
    transposed: bool = False

    @classmethod
    def whole(cls, weight: Weight) -> "Slab":
        columns = weight.shape[-1] if weight.shape else 1
        rows = prod(weight.shape[:-1]) if columns else 0
        return cls(weight, range(rows), range(columns))

    @classmethod
    def matrices(cls, weight: Weight) -> list["Slab"]:
        """One for each matrix of a stack."""
        whole = cls.whole(weight)
        if len(weight.shape) < 3 or not whole.rows:
            return [whole]
        height = weight.shape[-2]
        return [whole.cut(start, start + height) for start in whole.rows[::height]]

    @property
    def shape(self) -> tuple[int, int]:
        if self.transposed:
            return len(self.columns), len(self.rows)
        return len(self.rows), len(self.columns)

    def cut(self, start: int, stop: int) -> "Slab":
        """Rows `start` to `stop`, as they are after any transposition."""
        if self.transposed:
            return Slab(self.weight, self.rows, self.columns[start:stop], transposed=True)
        return Slab(self.weight, self.rows[start:stop], self.columns)

    def pieces(self) -> Iterator[tuple[int, "Slab"]]:
        """Pieces of about SLAB_BYTES, each with its first row. A transposed slab has to be read whole."""
        rows, columns = self.shape
        if not rows * columns:
            return
        row_bytes = columns * DTYPES[self.weight.stored.dtype].itemsize
        bands = max(1, SLAB_BYTES // (row_bytes * _BAND_ROWS))
        step = rows if self.transposed else bands * _BAND_ROWS
        for start in range(0, rows, step):
            yield start, self.cut(start, start + step)

    @property
    def span(self) -> Span:
        """The whole rows that it lies in."""
        return self.weight.stored.rows(self.rows.start, self.rows.stop)

    def scale_spans(self) -> list[Span]:
        return self.weight.scales.spans(self.rows) if self.weight.scales else []

    def raw(self, read: Read) -> np.ndarray:
        """Its elements as they are stored."""
        whole_rows = self.weight.stored.array(read, self.span).reshape(len(self.rows), -1)
        matrix = whole_rows[:, self.columns.start : self.columns.stop]
        return matrix.T if self.transposed else matrix

    def encoded(self, read: Read) -> Encoded:
        codes = self.raw(read)
        dtype = self.weight.stored.dtype
        scales = self.weight.scales
        if scales is None:
            return Encoded.unscaled(codes, dtype)
        grid = scales.grid(read, self.rows, self.columns)
        if self.transposed:
            matrix = Encoded(codes, dtype, grid.values.take(grid.of_column, axis=1), grid.of_row)
        else:
            matrix = Encoded(codes, dtype, grid.values.T.take(grid.of_row, axis=1), grid.of_column)
        check_scales(scales.tensors[0], grid, matrix)
        return matrix

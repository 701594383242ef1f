"""Rectangles of source weights: where their bytes lie, and how they reach the kernel."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from ..formats.encoded import NIBBLES, Encoded, one_to_a_byte
from ..formats.safetensors import Read, Span
from .encodings.soundness import are_plainly_sound, check_scales
from .encodings.weight import Weight

SLAB_BYTES = 1 << 21  # Stays in cache, even as float32.
_BAND_ROWS = 16  # The kernels take this many rows at once.


class Slab(NamedTuple):
    """Rows and columns of a weight whose leading axes are flattened into rows. A scaled slab lies within one matrix."""

    weight: Weight
    rows: range | tuple[int, ...]
    columns: range
    transposed: bool = False

    @classmethod
    def whole(cls, weight: Weight) -> Slab:
        shape = weight.shape
        columns = shape[-1] if shape else 1
        rows = prod(shape[:-1]) if columns else 0
        return cls(weight, range(rows), range(columns))

    @classmethod
    def of_weight(cls, weight: Weight, by_matrix: bool) -> list[Slab]:
        """All of it: one slab for each matrix of a stack if that is asked for or it has scales, and else one."""
        whole = cls.whole(weight)
        if len(weight.shape) < 3 or not whole.rows or not (by_matrix or weight.scales):
            return [whole]
        height = weight.shape[-2]
        return [whole.cut(start, start + height) for start in whole.rows[::height]]

    @property
    def shape(self) -> tuple[int, int]:
        if self.transposed:
            return len(self.columns), len(self.rows)
        return len(self.rows), len(self.columns)

    @property
    def covered(self) -> range:
        """Its rows, and any that it skips between them."""
        if isinstance(self.rows, range):
            return self.rows if self.rows.step == 1 else range(self.rows[0], self.rows[-1] + 1)
        return range(min(self.rows), max(self.rows) + 1)

    @property
    def has_whole_rows(self) -> bool:
        return not self.transposed and self.columns == Slab.whole(self.weight).columns

    @property
    def is_all_of_its_span(self) -> bool:
        return self.has_whole_rows and self.rows == self.covered

    @property
    def span(self) -> Span:
        covered = self.covered
        return self.weight.stored.rows(covered.start, covered.stop)

    def side_spans(self) -> list[Span]:
        """What else must be read for its values."""
        return self.weight.scales.spans(self.covered) if self.weight.scales else []

    def cut(self, start: int, stop: int) -> Slab:
        """Rows `start` to `stop`, as they are after any transposition."""
        if self.transposed:
            return Slab(self.weight, self.rows, self.columns[start:stop], transposed=True)
        return Slab(self.weight, self.rows[start:stop], self.columns)

    def pieces(self, slabs_each: int = 1) -> Iterator[tuple[int, Slab]]:
        """Of about that many times SLAB_BYTES, each with its first row. A transposed slab has to be read whole."""
        rows, columns = self.shape
        if not rows * columns:
            return
        bands = max(1, slabs_each * SLAB_BYTES // (self.weight.stored.row_bytes * _BAND_ROWS))
        step = bands * _BAND_ROWS
        if self.transposed or rows <= step:
            yield 0, self
            return
        for start in range(0, rows, step):
            yield start, self.cut(start, start + step)

    def own_rows(self, of_covered: np.ndarray) -> np.ndarray:
        """Its share of something that has an item for each covered row."""
        if isinstance(self.rows, range):
            return of_covered[:: self.rows.step]
        return of_covered[np.array(self.rows) - min(self.rows)]

    def stored_rows(self, read: Read) -> np.ndarray:
        """Whole, and as they are stored."""
        stored = self.weight.stored
        return self.own_rows(stored.array(read, self.span).reshape(len(self.covered), -1))

    def raw(self, read: Read) -> np.ndarray:
        """Its elements as they are stored, unless they are nibbles."""
        return self._own_columns(self.stored_rows(read))

    def encoded(self, read: Read) -> Encoded:
        dtype = self.weight.dtype
        codes = self.stored_rows(read)
        if dtype in NIBBLES and not self.has_whole_rows:
            codes, dtype = one_to_a_byte(codes, dtype)
        if dtype not in NIBBLES:
            codes = self._own_columns(codes)
        scales = self.weight.scales
        if scales is None:
            return Encoded.unscaled(codes, dtype)
        grid = scales.grid(read, self.covered, self.columns)
        of_row = self.own_rows(grid.of_row)
        if self.transposed:
            matrix = Encoded(codes, dtype, grid.values.take(grid.of_column, axis=1), of_row)
        else:
            matrix = Encoded(codes, dtype, grid.values.T.take(of_row, axis=1), grid.of_column)
        if not are_plainly_sound(scales.tensors[0], grid.values.min(), grid.values.max()):
            check_scales(scales.tensors[0], matrix)
        return matrix

    def _own_columns(self, whole_rows: np.ndarray) -> np.ndarray:
        matrix = whole_rows[:, self.columns.start : self.columns.stop : self.columns.step]
        return matrix.T if self.transposed else matrix

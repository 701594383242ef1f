"""Rectangles of source weights: where their bytes lie, and how they reach the kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

import numpy as np

from ..errors import OrcaError
from ..formats import DTYPES, Encoded, NotFinite, widen
from .encodings import Weight
from .headers import Stored
from .store import Read, Span

SLAB_BYTES = 1 << 21  # Stays in cache between the read and the kernel.
_EXPONENT_SCALES = np.append(2.0 ** (np.arange(255) - 127), np.nan).astype(np.float32)


class Slab(NamedTuple):
    """Rows and columns of a weight whose leading axes are flattened into rows. An FP8 slab lies within one matrix."""

    weight: Weight
    rows: range
    columns: range
    transposed: bool = False

    @classmethod
    def whole(cls, weight: Weight) -> "Slab":
        *rows, columns = (1, *weight.stored.shape)
        return cls(weight, range(prod(rows) if columns else 0), range(columns))

    @classmethod
    def matrices(cls, weight: Weight) -> list["Slab"]:
        *stack, rows, columns = (1, 1, *weight.stored.shape)
        return [cls(weight, range(n * rows, (n + 1) * rows), range(columns)) for n in range(prod(stack))]

    @property
    def shape(self) -> tuple[int, int]:
        return (len(self.columns), len(self.rows)) if self.transposed else (len(self.rows), len(self.columns))

    @property
    def nbytes(self) -> int:
        return len(self.rows) * len(self.columns) * DTYPES[self.weight.stored.dtype].itemsize

    def cut(self, start: int, stop: int) -> "Slab":
        """Rows `start` to `stop`, as they are after any transposition."""
        if self.transposed:
            return Slab(self.weight, self.rows, self.columns[start:stop], True)
        return Slab(self.weight, self.rows[start:stop], self.columns)

    def pieces(self) -> Iterator[tuple[int, "Slab"]]:
        """Pieces of about SLAB_BYTES, each with its first row. A transposed slab is read whole in any case."""
        rows, columns = self.shape
        row_bytes = max(1, columns * DTYPES[self.weight.stored.dtype].itemsize)
        step = rows if self.transposed else max(16, SLAB_BYTES // row_bytes & -16)
        return ((start, self.cut(start, start + step)) for start in range(0, rows, step))

    @property
    def span(self) -> Span:
        stored = self.weight.stored
        width = stored.shape[-1] if stored.shape else 1
        return stored.elements(self.rows.start * width, self.rows.stop * width)

    def spans(self) -> list[Span]:
        return [self.span, *(span for _, span in self._scale_spans())]

    def raw(self, read: Read) -> np.ndarray:
        matrix = self.weight.stored.array(read, self.span).reshape(len(self.rows), -1)
        matrix = matrix[:, self.columns.start : self.columns.stop]
        return matrix.T if self.transposed else matrix

    def encoded(self, read: Read) -> Encoded:
        codes, (stored, scale, block, heads) = self.raw(read), self.weight
        if scale is None:
            return Encoded.unscaled(codes, stored.dtype)
        grid = np.concatenate([_multipliers(part, read, span) for part, span in self._scale_spans()])
        grid = grid.reshape(-1, -(-stored.shape[-1] // block[1]))
        rows = np.arange(self.rows.start, self.rows.stop) % stored.shape[-2]
        if heads:
            head, within = rows // heads.rows, (heads.rows_before + rows % heads.rows) // block[0]
            in_values = scale.shape[0] + head * heads.value_blocks + within - heads.key_blocks
            row_blocks = np.where(within < heads.key_blocks, head * heads.key_blocks + within, in_values)
        else:
            row_blocks = rows // block[0] - rows[0] // block[0]
        column_blocks = np.arange(self.columns.start, self.columns.stop) // block[1]
        if self.transposed:
            return Encoded(codes, stored.dtype, grid.take(column_blocks, 1), row_blocks)
        return Encoded(codes, stored.dtype, grid.T.take(row_blocks, 1), column_blocks)

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except NotFinite as error:
            raise OrcaError(f"{self.weight.stored} holds {error}") from None

    def _scale_spans(self) -> list[tuple[Stored, Span]]:
        stored, scale, block, heads = self.weight
        if scale is None:
            return []
        if heads:
            return [(scale, scale.span), (heads.value_scale, heads.value_scale.span)]
        if prod(scale.shape) == 1:
            return [(scale, scale.span)]
        height, width = stored.shape[-2:]
        matrix, first = divmod(self.rows.start, height)
        above, across = matrix * -(-height // block[0]), -(-width // block[1])
        start, stop = above + first // block[0], above + (first + len(self.rows) - 1) // block[0] + 1
        return [(scale, scale.elements(start * across, stop * across))]


def _multipliers(scale: Stored, read: Read, span: Span) -> np.ndarray:
    values = scale.array(read, span)
    values = _EXPONENT_SCALES[values] if values.itemsize == 1 else widen(values, scale.dtype)
    if not np.isfinite(values).all():
        raise OrcaError(f"{scale} holds a scale that is NaN or infinite")
    return values

"""What an encoding makes of a release's tensors."""

from typing import NamedTuple, Protocol

import numpy as np

from ...formats.safetensors import Read, Span, Stored


class ScaleGrid(NamedTuple):
    """The scales of a rectangle of weights. That of element [r, c] is values[of_row[r], of_column[c]]."""

    values: np.ndarray  # float32
    of_row: np.ndarray
    of_column: np.ndarray


class Scales(Protocol):
    """Where a weight's scales lie, and which elements each covers. `rows` never cross from one matrix to the next."""

    @property
    def tensors(self) -> tuple[Stored, ...]: ...

    def spans(self, rows: range) -> list[Span]:
        """All that `grid` reads."""

    def grid(self, read: Read, rows: range, columns: range) -> ScaleGrid: ...


class Weight(NamedTuple):
    """A source tensor and, if it is encoded, its scales."""

    stored: Stored
    scales: Scales | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values that it stands for."""
        return self.stored.shape

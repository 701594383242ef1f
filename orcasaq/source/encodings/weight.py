"""What an encoding makes of a release's tensors."""

from typing import NamedTuple, Protocol

import numpy as np

from ...formats.encoded import NIBBLES
from ...formats.quant import Quant
from ...formats.safetensors import Read, Span, Stored


class Hints(NamedTuple):
    """What a family says about its scales, and shapes don't."""

    per_head_kv_scales: bool
    sharded_qkv: bool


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
    """A tensor of the model as a release stores it and, if it is encoded, how to decode it."""

    name: str  # The one that it would have as a float tensor.
    stored: Stored  # Nibbles are described as rows of bytes, whatever the header calls them.
    dtype: str  # Of its codes.
    scales: Scales | None = None
    exact_quant: Quant | None = None  # The format in which MLX can hold these very codes and scales.
    row_order: tuple[range, ...] = ()  # If the stored rows aren't in the model's order, the runs that put them so.

    @classmethod
    def plain(cls, stored: Stored) -> Weight:
        return cls(stored.name, stored, stored.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values that it stands for."""
        if self.dtype in NIBBLES:
            return (*self.stored.shape[:-1], 2 * self.stored.shape[-1])
        return self.stored.shape

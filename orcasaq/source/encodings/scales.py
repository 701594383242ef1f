"""The ways in which releases lay out their scales. Each class but `Block` is a `Scales`."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from ...errors import OrcaError
from ...formats.dtypes import ceil_div, widen
from ...formats.encoded import E4M3_VALUES, E8M0_VALUES
from ...formats.safetensors import Read, Span, Stored
from .weight import ScaleGrid

EXPONENTS = ("F8_E8M0", "U8")


class Block(NamedTuple):
    """The rectangle of weights that shares a scale."""

    rows: int
    columns: int

    def grid_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The scales that a weight of this shape needs. Blocks at the edges may be short."""
        *stack, rows, columns = shape
        return (*stack, ceil_div(rows, self.rows), ceil_div(columns, self.columns))

    def of_columns(self, columns: range) -> np.ndarray:
        return _blocks_of(columns, self.columns)


class BlockScales(NamedTuple):
    """A scale for each block of each matrix. A block may be a row, a column or the whole matrix."""

    scale: Stored
    block: Block
    height: int  # Of one matrix, in rows.
    across: int  # Blocks in a row.

    @classmethod
    def of(cls, shape: tuple[int, ...], scale: Stored, block: Block) -> BlockScales:
        if prod(scale.shape) == 1:  # One block, even if the weight is a stack.
            shape = (prod(shape[:-1]), shape[-1])
            block = Block(*shape)
        return cls(scale, block, shape[-2], ceil_div(shape[-1], block.columns))

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return (self.scale,)

    def spans(self, rows: range) -> list[Span]:
        first = self._block_row(rows[0])
        last = self._block_row(rows[-1])
        return [self.scale.elements(first * self.across, (last + 1) * self.across)]

    def grid(self, read: Read, rows: range, columns: range) -> ScaleGrid:
        stored = self.stored_grid(read, rows, columns)
        return ScaleGrid(multipliers(stored.values, self.scale.dtype), stored.of_row, stored.of_column)

    def stored_grid(self, read: Read, rows: range, columns: range) -> ScaleGrid:
        """With the values as they are stored."""
        (span,) = self.spans(rows)
        values = self.scale.array(read, span).reshape(-1, self.across)
        rows_into_block = rows.start % self.height % self.block.rows
        of_row = _blocks_of(range(rows_into_block, rows_into_block + len(rows)), self.block.rows)
        return ScaleGrid(values, of_row, self.block.of_columns(columns))

    def _block_row(self, row: int) -> int:
        matrix, row_in_matrix = divmod(row, self.height)
        return matrix * ceil_div(self.height, self.block.rows) + row_in_matrix // self.block.rows


class TwoLevelScales(NamedTuple):
    """NVFP4's: a small scale for each group, under a global one for each matrix, or each half of a fused one."""

    groups: BlockScales
    global_scale: Stored
    divides: bool
    rows_per_global: int
    denominator: Stored | None = None  # Inkling stores each global scale as a fraction.

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return (self.groups.scale, self.global_scale, *filter(None, [self.denominator]))

    def spans(self, rows: range) -> list[Span]:
        return [*self.groups.spans(rows), *(tensor.span for tensor in self.tensors[1:])]

    def grid(self, read: Read, rows: range, columns: range) -> ScaleGrid:
        grid = self.groups.grid(read, rows, columns)  # Each row has its own scales, so `values` is [rows, groups].
        return grid._replace(values=under_global(grid.values, self.globals(read, rows)[:, None], self.divides))

    def globals(self, read: Read, rows: range) -> np.ndarray:
        """For each row, as the release gives it."""
        values = widen(self.global_scale.array(read), self.global_scale.dtype)
        if self.denominator:
            values = values / widen(self.denominator.array(read), self.denominator.dtype)
        found = values[np.arange(rows.start, rows.stop) // self.rows_per_global]
        if not (np.isfinite(found).all() and found.min() > 0):
            raise OrcaError(f"{self.global_scale} holds a scale that is zero, negative, NaN or infinite")
        return found


class HeadScales(NamedTuple):
    """MiMo's blocks, which run over each head's key rows and on into its value rows.

    The blocks that start among a head's keys are in the key's scale tensor, and the rest in the value's.
    """

    key_scale: Stored
    value_scale: Stored
    block: Block
    key_blocks: int  # For each head.
    value_blocks: int
    head_rows: int  # In this weight.
    rows_before: int  # The head's rows that precede this weight's: none for keys, and the keys for values.

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return (self.key_scale, self.value_scale)

    def spans(self, rows: range) -> list[Span]:
        return [self.key_scale.span, self.value_scale.span]

    def grid(self, read: Read, rows: range, columns: range) -> ScaleGrid:
        both = [multipliers(scale.array(read), scale.dtype).reshape(scale.shape) for scale in self.tensors]
        head, row_in_head = np.divmod(np.arange(rows.start, rows.stop), self.head_rows)
        block_in_head = (self.rows_before + row_in_head) // self.block.rows
        among_keys = head * self.key_blocks + block_in_head
        among_values = len(both[0]) + head * self.value_blocks + block_in_head - self.key_blocks
        of_row = np.where(block_in_head < self.key_blocks, among_keys, among_values)
        return ScaleGrid(np.concatenate(both), of_row, self.block.of_columns(columns))


@lru_cache(64)  # Every expert has the same ones.
def _blocks_of(positions: range, block: int) -> np.ndarray:
    return np.arange(positions.start, positions.stop, positions.step) // block


def multipliers(stored: np.ndarray, dtype: str) -> np.ndarray:
    if dtype in EXPONENTS:
        return E8M0_VALUES.take(stored)
    if dtype == "F8_E4M3":
        return E4M3_VALUES.take(stored)
    return widen(stored, dtype)


def under_global(scales: np.ndarray, global_scale: np.ndarray, divides: bool) -> np.ndarray:
    return scales / global_scale if divides else scales * global_scale

"""The ways in which releases lay out their scales. Each class is a `Scales`."""

from math import prod
from typing import NamedTuple

import numpy as np

from ...errors import OrcaError
from ...formats.dtypes import ceil_div, widen
from ...formats.encoded import Encoded
from ...formats.safetensors import Read, Span, Stored
from .weight import ScaleGrid

# A scale is about its block's largest weight over 448. One above this would make weights of thousands.
LARGEST_SCALE = 8.0
_EXPONENT_SCALES = np.append(2.0 ** (np.arange(255) - 127), np.nan).astype(np.float32)
_MAGNITUDE_BITS = 0x7F


class Block(NamedTuple):
    """The rectangle of weights that shares a scale."""

    rows: int
    columns: int

    def grid_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The scales that a weight of this shape needs. Blocks at the edges may be short."""
        *stack, rows, columns = shape
        return (*stack, ceil_div(rows, self.rows), ceil_div(columns, self.columns))

    def of_columns(self, columns: range) -> np.ndarray:
        return np.arange(columns.start, columns.stop) // self.columns


class OneScale(NamedTuple):
    """One scale for the whole tensor."""

    scale: Stored

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return (self.scale,)

    def spans(self, rows: range) -> list[Span]:
        return [self.scale.span]

    def grid(self, read: Read, rows: range, columns: range) -> ScaleGrid:
        value = _multipliers(self.scale, read, self.scale.span)
        return ScaleGrid(value.reshape(1, 1), np.zeros(len(rows), np.int64), np.zeros(len(columns), np.int64))


class BlockScales(NamedTuple):
    """A scale for each block of each matrix. A block may be a row, a column or the whole matrix."""

    scale: Stored
    block: Block
    height: int  # Of one matrix, in rows.
    across: int  # Blocks in a row.

    @classmethod
    def of(cls, weight: Stored, scale: Stored, block: Block) -> "BlockScales | OneScale":
        if prod(scale.shape) == 1:
            return OneScale(scale)
        height, width = weight.shape[-2:]
        return cls(scale, block, height, ceil_div(width, block.columns))

    @property
    def tensors(self) -> tuple[Stored, ...]:
        return (self.scale,)

    def spans(self, rows: range) -> list[Span]:
        first = self._block_row(rows[0])
        last = self._block_row(rows[-1])
        return [self.scale.elements(first * self.across, (last + 1) * self.across)]

    def grid(self, read: Read, rows: range, columns: range) -> ScaleGrid:
        (span,) = self.spans(rows)
        values = _multipliers(self.scale, read, span).reshape(-1, self.across)
        rows_into_block = rows.start % self.height % self.block.rows
        of_row = np.arange(rows_into_block, rows_into_block + len(rows)) // self.block.rows
        return ScaleGrid(values, of_row, self.block.of_columns(columns))

    def _block_row(self, row: int) -> int:
        matrix, row_in_matrix = divmod(row, self.height)
        return matrix * ceil_div(self.height, self.block.rows) + row_in_matrix // self.block.rows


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
        both = [_multipliers(scale, read, scale.span).reshape(scale.shape) for scale in self.tensors]
        head, row_in_head = np.divmod(np.arange(rows.start, rows.stop), self.head_rows)
        block_in_head = (self.rows_before + row_in_head) // self.block.rows
        among_keys = head * self.key_blocks + block_in_head
        among_values = len(both[0]) + head * self.value_blocks + block_in_head - self.key_blocks
        of_row = np.where(block_in_head < self.key_blocks, among_keys, among_values)
        return ScaleGrid(np.concatenate(both), of_row, self.block.of_columns(columns))


def check_scales(scale: Stored, grid: ScaleGrid, matrix: Encoded) -> None:
    """Refuse scales that no encoder writes. A block whose codes are all zero is dead, and may have any size."""
    smallest = grid.values.min()
    largest = grid.values.max()
    all_zero_exponents = largest == _EXPONENT_SCALES[0]
    if 0 < smallest <= largest <= LARGEST_SCALE and not all_zero_exponents:
        return
    if not np.isfinite(grid.values).all():
        raise OrcaError(f"{scale} holds a scale that is NaN or infinite")
    if smallest < 0:
        raise OrcaError(f"{scale} holds a negative scale")
    is_live = (matrix.codes & _MAGNITUDE_BITS) != 0
    live_scales = matrix.scales[matrix.blocks].T[is_live]
    if not live_scales.size:
        return
    if all_zero_exponents or live_scales.min() == 0:
        raise OrcaError(f"{scale} holds a scale of zero for weights that aren't zero. Download the file again")
    if live_scales.max() > LARGEST_SCALE:
        raise OrcaError(
            f"{scale} holds a scale of {live_scales.max():.4g}, which is too large for any weight. "
            "Scales must be multipliers, even under the name scale_inv, and these look like true inverses"
        )


def _multipliers(scale: Stored, read: Read, span: Span) -> np.ndarray:
    values = scale.array(read, span)
    if values.itemsize == 1:
        return _EXPONENT_SCALES[values]
    return widen(values, scale.dtype)

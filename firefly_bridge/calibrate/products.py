"""Sums over tokens, for each matrix of a stack. They are running sums, so any amount of text fits in them."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from ..running.watching import Seen

_PANELS = 4  # A symmetric product is worked out in these many, each only as far as the diagonal.


class Products:
    """Each matrix's weighted sum of outer products: of its inputs with themselves, or with other values."""

    def __init__(self, matrices: int, device: torch.device) -> None:
        self._matrices = matrices
        self._sums: Tensor | None = None
        self._shares = torch.zeros(matrices, 2, device=device)  # Their sum, and that of their squares.
        self._waiting: list[list[Tensor]] = []

    @property
    def tokens(self) -> Tensor:
        """How many tokens of equal shares would say as much."""
        total, squares = self._shares.T
        return (total.square() / squares).nan_to_num(0)

    def add(self, seen: Seen, others: Tensor | None = None) -> None:
        rows, shares, groups = seen
        # Tempered, so that a few loud tokens don't make up the whole estimate.
        loudness = rows.float().norm(dim=1).clamp(min=1e-20)  # [tokens]
        factors = (shares / loudness).sqrt()[:, None]
        row_numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        matrix_of_row = torch.searchsorted(groups.ends, row_numbers, right=True)
        self._shares.index_add_(0, matrix_of_row, torch.stack([shares, shares.square()], 1))
        sides = [rows] if others is None else [rows, others]
        self._waiting.append([matrix_of_row, *(side * factors for side in sides)])
        # A product of a few rows costs a pass over the sums all the same, so rows wait until they are as large.
        if sum(len(each[0]) for each in self._waiting) >= self._matrices * rows.shape[1]:
            self._multiply()

    def take(self) -> Tensor | None:
        """[matrices, columns, columns of the other side], or None if nothing was added."""
        if self._waiting:
            self._multiply()
        sums = self._sums
        self._sums = None
        return sums

    def _multiply(self) -> None:
        matrix_of_row, *sides = map(torch.cat, zip(*self._waiting))
        self._waiting = []
        in_order, order = matrix_of_row.sort(stable=True)
        sides = [side.index_select(0, order) for side in sides]
        each_matrix = torch.arange(self._matrices, device=order.device)
        ends = torch.searchsorted(in_order, each_matrix, right=True, out_int32=True)
        sums = _gram(sides[0], ends) if len(sides) == 1 else grouped_mm(sides[0].T, sides[1], offs=ends)
        self._sums = sums if self._sums is None else self._sums.add_(sums)


def _gram(rows: Tensor, ends: Tensor) -> Tensor:
    columns = rows.shape[1]
    height = columns // _PANELS
    gram = rows.new_empty(len(ends), columns, columns)
    for start in range(0, columns, height):
        stop = start + height
        panel = grouped_mm(rows[:, start:stop].T, rows[:, :stop], offs=ends)
        gram[:, start:stop, :stop] = panel
        gram[:, :start, start:stop] = panel[:, :, :start].mT
    return gram

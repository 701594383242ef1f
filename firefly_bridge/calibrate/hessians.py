"""What a matrix's inputs say about how its errors matter."""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from ..running.watching import Seen

PRIOR_TOKENS_PER_COLUMN = 1.5


class Moments:
    """The second moment of the inputs of each matrix in a stack. It is a running sum, so any text fits in it."""

    def __init__(self, matrices: int, prior: Tensor) -> None:
        self._prior = prior  # The data-free importance of each column.
        self._moments: Tensor | None = None  # [matrices, columns, columns]
        self._powers = torch.zeros(matrices, 2, device=prior.device)  # Sums of squared shares, and of fourth powers.

    def add(self, seen: Seen) -> None:
        rows, shares, groups = seen
        # Tempered, so that a few loud tokens don't make up the whole estimate.
        loudness = rows.float().norm(dim=1).clamp(min=1e-20)  # [tokens]
        weighted = rows.float() * (shares / loudness).sqrt()[:, None]  # [tokens, columns]
        moments = grouped_mm(weighted.T, weighted, offs=groups.ends)
        self._moments = moments if self._moments is None else self._moments.add_(moments)
        row_numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        matrix_of_row = torch.searchsorted(groups.ends, row_numbers, right=True)
        self._powers.index_add_(0, matrix_of_row, torch.stack([shares.square(), shares.pow(4)], 1))

    def take_hessians(self) -> Tensor:
        """Each moment, scaled to a mean diagonal of 1 and drawn toward the data-free importance.

        The fewer tokens a matrix saw, the nearer it is to that diagonal, for which feedback does nothing.
        """
        columns = len(self._prior)
        moments = self._moments
        self._moments = None
        if moments is None:
            moments = self._prior.new_zeros(len(self._powers), columns, columns)
        diagonals = moments.diagonal(dim1=1, dim2=2)
        mean_diagonals = diagonals.mean(1)
        is_sound = (mean_diagonals > 0) & mean_diagonals.isfinite()
        squares, fourths = self._powers.T
        effective_tokens = squares.square() / fourths  # A token with a small router weight is worth less than one.
        trust = effective_tokens / (effective_tokens + PRIOR_TOKENS_PER_COLUMN * columns)
        is_sound &= trust.isfinite()
        trust = trust.where(is_sound, 0)
        moments.masked_fill_(~is_sound[:, None, None], 0)
        moments *= (trust / mean_diagonals).where(is_sound, 0)[:, None, None]
        diagonals += (1 - trust)[:, None] * self._prior
        return moments

"""Fitting experts' down projections to what their own rounded gate and up give them."""

import random
from collections.abc import Mapping

import torch
from torch import Tensor

from ..running.sites import Site
from ..running.watching import Traffic
from .products import Products

_ENOUGH_TOKENS_PER_COLUMN = 8
_DAMPING = 0.1
_PRIOR_TOKENS_PER_COLUMN = 0.7


def corrected(down: Tensor, traffic: Traffic, rounded: Mapping[Site, Tensor]) -> Tensor:
    """The weights that come nearest to the source's outputs from those inputs. With few tokens, they hardly move."""
    matrices, _, columns = down.shape
    products = Products(matrices, down.device)
    # Only some of a long text is needed, and its batches are in order of length.
    traffic = traffic._replace(calls=random.Random(0).sample(traffic.calls, len(traffic.calls)))
    rows_seen = 0
    for source, own in zip(traffic.into_down({}), traffic.into_down(rounded)):
        products.add(own, torch.cat([own.rows, source.rows - own.rows], 1))
        rows_seen += len(own.rows)
        if rows_seen >= _ENOUGH_TOKENS_PER_COLUMN * columns * matrices:
            break
    sums = products.take()
    if sums is None:
        return down
    moments, shortfalls = sums.chunk(2, 2)
    diagonals = moments.diagonal(dim1=1, dim2=2)
    ridge = _PRIOR_TOKENS_PER_COLUMN * columns * diagonals.mean(1) / products.tokens
    diagonals += _DAMPING * diagonals + ridge[:, None]
    factors, _ = torch.linalg.cholesky_ex(moments)  # It fails for an expert that no token reached.
    halfway = torch.linalg.solve_triangular(factors, shortfalls, upper=False)
    mixtures = torch.linalg.solve_triangular(factors.mT, halfway, upper=True)
    changes = down.float() @ mixtures.mT
    return down + changes.nan_to_num(0, 0, 0)

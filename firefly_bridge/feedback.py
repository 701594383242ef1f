"""Rounding with error feedback (GPTQ): each column's error is made up for by the columns not yet rounded."""

from typing import NamedTuple

import torch
from torch import Tensor

from .running.modules import linear
from .running.runner import Seen

BLOCK = 64
DAMPING = 0.03
PRIOR_TOKENS_PER_COLUMN = 1.5


class Curvature(NamedTuple):
    """For a stack of matrices: each column's importance, the order to round them in, and how errors spread."""

    importance: Tensor
    order: Tensor
    spread: Tensor


def hessian(seen: list[Seen], prior: Tensor) -> Tensor:
    """The inputs' second moment, scaled to a mean diagonal of 1 and drawn toward the data-free importance.

    The fewer tokens a matrix saw, the nearer it is to that diagonal, for which feedback does nothing.
    """
    moment = torch.zeros(len(prior), len(prior), device=prior.device)
    squares = fourths = 0.0
    for rows, shares in seen:
        # Tempered, so that a few loud tokens don't make up the whole estimate.
        loudness = rows.float().norm(dim=1).clamp(min=1e-20)
        weighted = (rows * (shares / loudness).sqrt()[:, None]).T.contiguous()
        moment += linear(weighted, weighted)
        squares, fourths = squares + shares.square().sum().item(), fourths + shares.pow(4).sum().item()
    scale = moment.diagonal().mean().item()
    if not 0 < scale < float("inf"):
        return prior.diag()
    tokens = squares**2 / fourths  # A token with a small router weight is worth less than one.
    trust = tokens / (tokens + PRIOR_TOKENS_PER_COLUMN * len(prior))
    moment *= trust / scale
    moment.diagonal().add_((1 - trust) * prior)
    return moment


def curvature(hessians: Tensor) -> Curvature:
    importance = hessians.diagonal(dim1=1, dim2=2).clone()
    backward = importance.argsort(dim=1, stable=True)  # The most important columns are rounded first.
    ordered = torch.stack([matrix[order][:, order] for matrix, order in zip(hessians, backward)])
    diagonal = ordered.diagonal(dim1=1, dim2=2)
    diagonal += DAMPING * (diagonal + diagonal.median(dim=1, keepdim=True).values)
    # With H = U Uᵀ and U upper triangular, a column's target is its weights plus earlier errors times U's column.
    factor = torch.linalg.cholesky(ordered).flip(1, 2)
    return Curvature(importance, backward.flip(1), (factor / factor.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous())


def round_with_feedback(weights: Tensor, scales: Tensor, biases: Tensor, bits: int, shape: Curvature) -> Tensor:
    """Codes for a stack of matrices on fixed grids. All arguments are [matrices, rows, ...]."""
    count, _, columns = weights.shape
    each = torch.arange(count, device=weights.device)[:, None]
    groups = shape.order // (columns // scales.shape[2])
    errors = weights.mT[each, shape.order]  # Holds a column's weights until it is rounded, then its error.
    codes = torch.empty_like(errors)
    scales, biases = scales.mT.contiguous(), biases.mT.contiguous()
    for start in range(0, columns, BLOCK):
        block = slice(start, start + BLOCK)
        targets = torch.baddbmm(errors[:, block], shape.spread[:, block, :start], errors[:, :start])
        steps, offsets = scales[each, groups[:, block]], biases[each, groups[:, block]]
        targets -= offsets
        errors[:, block] -= offsets
        for n in range(targets.shape[1]):
            here, local = slice(start + n, start + n + 1), slice(n, n + 1)
            target = torch.baddbmm(
                targets[:, local], shape.spread[:, here, start : start + n], errors[:, start : start + n]
            )
            codes[:, here] = target.div_(steps[:, local]).round_().clamp_(0, 2**bits - 1)
            errors[:, here].addcmul_(codes[:, here], steps[:, local], value=-1)
    return codes[each, shape.order.argsort(dim=1)].mT

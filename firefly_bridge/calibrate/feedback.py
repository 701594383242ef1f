"""Rounding with error feedback (GPTQ): each column's error is made up for by the columns not yet rounded."""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 64
DAMPING = 0.03


class Curvature(NamedTuple):
    """For a stack of matrices: each column's importance, the order to round them in, and how errors spread."""

    importance: Tensor  # [matrices, columns]
    order: Tensor  # [matrices, columns]
    spread: Tensor  # [matrices, columns, columns], in that order: how much of each earlier error a column takes up


def curvature(hessians: Tensor) -> Curvature:
    importance = hessians.diagonal(dim1=1, dim2=2).clone()
    least_first = importance.argsort(dim=1, stable=True)
    ordered = hessians.take_along_dim(least_first[:, :, None], 1).take_along_dim(least_first[:, None], 2)
    del hessians  # As large as the result.
    diagonal = ordered.diagonal(dim1=1, dim2=2)
    diagonal += DAMPING * (diagonal + diagonal.median(dim=1, keepdim=True).values)
    # With H = U Uᵀ and U upper triangular, a column's target is its weights plus earlier errors times U's column.
    upper = torch.linalg.cholesky(ordered).flip(1, 2)
    spread = (upper / upper.diagonal(dim1=1, dim2=2)[:, None]).mT.contiguous()
    # The most important columns are rounded first.
    return Curvature(importance, least_first.flip(1), spread)


def round_with_feedback(weights: Tensor, scales: Tensor, biases: Tensor, bits: int, curvature: Curvature) -> Tensor:
    """Codes for a stack of matrices on fixed grids. The tensors, and the result, are [matrices, rows, ...]."""
    count, _, columns = weights.shape
    each_matrix = torch.arange(count, device=weights.device)[:, None]
    group_size = columns // scales.shape[2]
    group_of_column = curvature.order // group_size
    scales = scales.mT.contiguous()  # [matrices, groups, rows]
    biases = biases.mT.contiguous()
    # [matrices, columns, rows]. It holds a column's weights until that is rounded, and then its error.
    errors = weights.mT[each_matrix, curvature.order]
    codes = torch.empty_like(errors)
    for start in range(0, columns, BLOCK):
        block = slice(start, start + BLOCK)
        steps = scales[each_matrix, group_of_column[:, block]]
        offsets = biases[each_matrix, group_of_column[:, block]]
        # Earlier blocks' errors reach the whole block in one product.
        targets = torch.baddbmm(errors[:, block], curvature.spread[:, block, :start], errors[:, :start])
        targets -= offsets
        errors[:, block] -= offsets
        _round_block(targets, steps, bits, curvature.spread[:, block, block], errors[:, block], codes[:, block])
    return codes[each_matrix, curvature.order.argsort(dim=1)].mT


def _round_block(targets: Tensor, steps: Tensor, bits: int, spread: Tensor, errors: Tensor, codes: Tensor) -> None:
    """One column after another. It fills `codes`, and takes what they stand for from `errors`."""
    for column in range(targets.shape[1]):
        here = slice(column, column + 1)
        target = torch.baddbmm(targets[:, here], spread[:, here, :column], errors[:, :column])
        codes[:, here] = target.div_(steps[:, here]).round_().clamp_(0, 2**bits - 1)
        errors[:, here].addcmul_(codes[:, here], steps[:, here], value=-1)

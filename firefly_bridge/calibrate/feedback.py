"""Rounding with error feedback (GPTQ): each column's error is made up for by the columns not yet rounded.

The device carries errors from one group of columns to the next. Within a group, the kernel does.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from orcasaq.formats.quant import GROUP_SIZES, Packed
from orcasaq.rounding.kernels.lanes import LANES
from orcasaq.rounding.methods import Quantize

from .groups import GroupRounder

DAMPING = 0.01


class Curvature(NamedTuple):
    """For a stack of matrices. A row's loss is the squared length of `factor @ errors`, with its errors in order."""

    order: Tensor  # [matrices, columns], the most important first
    factor: Tensor  # [matrices, columns, columns], lower triangular


def curvature_of(hessians: Tensor) -> Curvature:
    least_first = _least_first(hessians.diagonal(dim1=1, dim2=2))
    each_matrix = torch.arange(len(hessians), device=hessians.device)[:, None]
    hessians = hessians[each_matrix, least_first]
    hessians = hessians.gather(2, least_first[:, None].expand_as(hessians))
    diagonal = hessians.diagonal(dim1=1, dim2=2)
    diagonal += DAMPING * diagonal.median(dim=1, keepdim=True).values
    upper = torch.linalg.cholesky(hessians).mT
    del hessians  # As large as the result.
    return Curvature(least_first.flip(1), upper.flip(1, 2))


def round_with_feedback(weights: Tensor, curvature: Curvature, action: Quantize) -> Packed:
    """`weights` is [matrices, rows, columns]. A group's grid is chosen when its turn comes, for its targets by then."""
    matrices, rows, columns = weights.shape
    size = action.quant.group_size
    device = weights.device
    if rows % LANES:
        weights = torch.nn.functional.pad(weights, (0, 0, 0, -rows % LANES))
    each_matrix = torch.arange(matrices, device=device)[:, None]
    # [matrices, columns, rows]. It holds a column's weights until that is rounded, and then its error.
    errors = weights.mT.contiguous()[each_matrix, curvature.order].float()

    in_blocks = curvature.factor.unflatten(2, (-1, size)).unflatten(1, (-1, size))
    blocks = in_blocks.diagonal(dim1=1, dim2=3).movedim(3, 0).contiguous()  # [groups, matrices, size, size]
    inverses = torch.linalg.solve_triangular(blocks, torch.eye(size, device=device), upper=False)
    rounder = GroupRounder(blocks.cpu().numpy(), curvature.order.cpu().numpy(), errors.shape[2], action)
    on_host = torch.empty(matrices, size, errors.shape[2], pin_memory=device.type == "cuda")

    for number, start in enumerate(range(0, columns, size)):
        group = slice(start, start + size)
        carried = curvature.factor[:, group, :start] @ errors[:, :start]
        on_host.copy_(torch.baddbmm(errors[:, group], inverses[number], carried))
        rounder.round(number, on_host.numpy())
        errors[:, group] -= on_host.to(device)
    return rounder.packed(rows)


def _least_first(importance: Tensor) -> Tensor:
    """Groups of every size stay together, so one order serves all widths. Each ranks as its most important column."""
    order = importance.argsort(dim=1, stable=True)
    ranks = order.argsort(dim=1)
    for size in sorted(GROUP_SIZES):
        if importance.shape[1] % size == 0:
            rank_of_group = ranks.unflatten(1, (-1, size)).amax(2)
            order = order.gather(1, rank_of_group.gather(1, order // size).argsort(dim=1, stable=True))
    return order

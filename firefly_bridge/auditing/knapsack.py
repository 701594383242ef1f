"""The multiple-choice knapsack: one item from each group, for the least cost within a budget."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

# Sizes are scaled so that the budget is this, less a margin. The solver's tolerance could otherwise overspend.
_SCALED_BUDGET = 1e4
_MARGIN = 1e-3


class Item(NamedTuple):
    size: int
    cost: float


def solve_knapsack(groups: Sequence[Sequence[Item]], budget: int) -> list[int] | None:
    """Each group's chosen item, by its place in the group, or None if nothing fits.

    The choice is the best, to a part in 10,000, of those that stay under the budget. It is met exactly only by the
    smallest items, when nothing else would do.
    """
    smallest = [group.index(min(group)) for group in groups]
    least_size = sum(group[place].size for group, place in zip(groups, smallest))
    if least_size > budget:
        return None

    sizes = np.concatenate([[item.size for item in group] for group in groups])
    costs = np.concatenate([[item.cost for item in group] for group in groups])
    membership = sparse.block_diag([np.ones((1, len(group))) for group in groups])  # [groups, items]
    one_from_each = optimize.LinearConstraint(membership, 1, 1)
    within_budget = optimize.LinearConstraint(sizes / budget * _SCALED_BUDGET, 0, _SCALED_BUDGET - _MARGIN)
    solution = optimize.milp(
        costs / (np.median(costs) or 1),  # Costs near 1e-6 would be lost in the solver's tolerance.
        integrality=1,
        bounds=(0, 1),
        constraints=[one_from_each, within_budget],
        options={"mip_rel_gap": 1e-4},
    )
    if solution.x is None:  # The smallest items fit, but not within the margin.
        return smallest

    chosen = []
    start = 0
    for group in groups:
        is_taken = solution.x[start : start + len(group)]
        chosen.append(int(is_taken.argmax()))
        start += len(group)
    return chosen

"""The multiple-choice knapsack: one item from each group, for the least cost within a budget.

It needs no solver, so a build has the same widths wherever it is planned or resumed.
"""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

_MOST_STATES = 1000  # The search is exact while it needs no more than this.


class Item(NamedTuple):
    size: int
    cost: float


class _Step(NamedTuple):
    """From a group's item to a larger one. Steps sort by how much cost a byte saves, most first."""

    cost_per_size: float
    group: int
    place: int


Groups = Sequence[Sequence[Item]]


def solve_knapsack(groups: Groups, budget: int) -> list[int] | None:
    """Each group's chosen item, by its place in the group, or None if nothing fits."""
    smallest = [group.index(min(group)) for group in groups]
    if _total(groups, smallest).size > budget:
        return None
    greedy, price = _climb(groups, smallest, budget)
    if not price:  # Everything that was worth having fitted.
        return greedy
    return _improve(groups, greedy, budget, price)


def _climb(groups: Groups, start: list[int], budget: int) -> tuple[list[int], float]:
    """Take the steps that save most for their size. The price of a byte is what the first that didn't fit saves."""
    chosen = list(start)
    spare = budget - _total(groups, chosen).size
    price = 0.0
    steps: list[_Step] = []

    def queue_best_step(group: int, most_growth: float) -> None:
        if step := min(_steps_up(groups, group, chosen[group], most_growth), default=None):
            heapq.heappush(steps, step)

    for group in range(len(groups)):
        queue_best_step(group, np.inf)
    while steps:
        step = heapq.heappop(steps)
        items = groups[step.group]
        growth = items[step.place].size - items[chosen[step.group]].size
        if growth <= spare:
            spare -= growth
            chosen[step.group] = step.place
        else:
            price = price or -step.cost_per_size
        queue_best_step(step.group, spare if price else np.inf)
    return chosen, price


def _steps_up(groups: Groups, group: int, place: int, most_growth: float) -> Iterator[_Step]:
    now = groups[group][place]
    for other_place, other in enumerate(groups[group]):
        growth = other.size - now.size
        if 0 < growth <= most_growth and other.cost < now.cost:
            yield _Step((other.cost - now.cost) / growth, group, other_place)


def _improve(groups: Groups, greedy: list[int], budget: int, price: float) -> list[int]:
    """Search the choices that could beat the greedy one, a group at a time.

    With bytes at their price, an item's waste is how much dearer it is than the cheapest of its group. A better
    choice wastes less in all than the greedy one does with its unspent bytes, which rules out nearly all of them.
    """
    sizes = [np.array([item.size for item in group]) for group in groups]
    costs = [np.array([item.cost for item in group], float) for group in groups]
    wastes = [cost + price * size - np.min(cost + price * size) for size, cost in zip(sizes, costs)]
    known = _total(groups, greedy)
    most_waste = sum(waste[place] for waste, place in zip(wastes, greedy)) + price * (budget - known.size)

    size = np.zeros(1, np.int64)  # These three have one value for each choice so far.
    cost = np.zeros(1)
    waste = np.zeros(1)
    trail = []
    for item_sizes, item_costs, item_wastes in zip(sizes, costs, wastes):
        earlier, places = np.nonzero(waste[:, None] + item_wastes <= most_waste)
        size = size[earlier] + item_sizes[places]
        cost = cost[earlier] + item_costs[places]
        waste = waste[earlier] + item_wastes[places]
        kept = _undominated(size, cost)
        size = size[kept]
        cost = cost[kept]
        waste = waste[kept]
        trail.append((earlier[kept], places[kept]))

    better = np.flatnonzero((size <= budget) & (cost < known.cost))
    if not better.size:
        return greedy
    state = better[-1]
    chosen = []
    for earlier, places in reversed(trail):
        chosen.append(int(places[state]))
        state = earlier[state]
    return chosen[::-1]


def _undominated(size: np.ndarray, cost: np.ndarray) -> np.ndarray:
    """The choices that cost less than every smaller one, smallest first, and thinned evenly if there are too many."""
    order = np.lexsort((cost, size))
    least_before = np.minimum.accumulate(np.concatenate([[np.inf], cost[order]]))[:-1]
    kept = order[cost[order] < least_before]
    return kept[:: 1 + len(kept) // _MOST_STATES]


def _total(groups: Groups, chosen: list[int]) -> Item:
    items = [group[place] for group, place in zip(groups, chosen)]
    return Item(sum(item.size for item in items), sum(item.cost for item in items))

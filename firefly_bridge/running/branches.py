"""Candidates share one computation for as long as their weights agree, and branch where they differ."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .sites import Site
from .variants import SOURCE, Candidate, Variant

State = Any  # Whatever a decoder layer returns: a tensor, or a tuple that starts with one. None before the first.
Choice = tuple[Variant, ...]  # One variant for each of a layer's sites.


@dataclass
class Branch:
    """Candidates that have had the same weights in every layer so far, and so have the same state."""

    candidates: list[int]  # Their positions in the sweep, rising.
    state: tuple[State, ...]  # One for each batch.


def split(
    branches: Iterable[Branch], candidates: Sequence[Candidate], sites: Sequence[Site]
) -> dict[Choice, list[Branch]]:
    """Part each branch by what its candidates put in these sites. Parts that need the same weights come together."""
    parts: list[tuple[Choice, Branch]] = []
    for branch in branches:
        positions_by_choice: dict[Choice, list[int]] = defaultdict(list)
        for position in branch.candidates:
            choice = tuple(candidates[position].get(site, SOURCE) for site in sites)
            positions_by_choice[choice].append(position)
        for choice, positions in positions_by_choice.items():
            parts.append((choice, Branch(positions, branch.state)))

    # Callers list similar candidates side by side, so in their order the fewest weights are swapped.
    parts.sort(key=lambda part: part[1].candidates[0])
    branches_by_choice: dict[Choice, list[Branch]] = defaultdict(list)
    for choice, branch in parts:
        branches_by_choice[choice].append(branch)
    return branches_by_choice


def joint_runs(branches: Iterable[Branch]) -> list[list[Branch]]:
    """Which of the branches with the same weights may go through a layer as one batch.

    A shared branch runs alone, so that its last bits don't depend on what else is being measured.
    """
    runs = []
    unshared = []
    for branch in branches:
        if len(branch.candidates) > 1:
            runs.append([branch])
        else:
            unshared.append(branch)
    if unshared:
        runs.append(unshared)
    return runs


def states_by_candidate(branches: Iterable[Branch]) -> list[list[State]]:
    state_at = {}
    for branch in branches:
        for position in branch.candidates:
            state_at[position] = list(branch.state)
    return [state_at[position] for position in sorted(state_at)]

"""Candidates share one computation for as long as their weights agree, and branch where they differ."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map, tree_map_only

from ..texts import Batch
from .sites import Site
from .variants import SOURCE, Candidate, Variant


class State(NamedTuple):
    """All that a batch carries from one layer to the next."""

    output: Any = None  # Whatever the layer returned: a tensor, or a tuple that starts with one.
    shared: Any = None  # What layers have left in the dicts that the model hands them, by the argument's name.
    embedded: Any = None  # The embedding's output, which some models feed to every layer.
    earlier: tuple[Any, ...] = ()  # The outputs before the last, for a model that draws on them.

    def of_the_layer(self) -> State:
        """Without what is older. Branches that have parted go on sharing that, so it is never copied."""
        return State(self.output, self.shared)

    def after(self, before: State) -> State:
        return self._replace(embedded=before.embedded, earlier=before.earlier)


class Trial(NamedTuple):
    """Candidates, and the text that they run on."""

    candidates: Sequence[Candidate]
    batches: Sequence[Batch]


@dataclass(eq=False)
class Branch:
    """Candidates of one trial that have had the same weights in every layer so far, and so have the same states."""

    trial: int
    candidates: list[int]  # Their positions in the trial, rising.
    states: list[State]  # One for each batch.


class Run(NamedTuple):
    """Branches with the same weights in one layer, which take one batch through it together."""

    candidate: Candidate  # Any of theirs.
    branches: list[Branch]
    batch_number: int
    batch: Batch

    def stacked_state(self) -> State:
        return tree_map(_concatenate, *(branch.states[self.batch_number] for branch in self.branches))

    def shares_of(self, state: State) -> Iterator[tuple[Branch, State]]:
        rows = len(self.batch.ids)
        for number, branch in enumerate(self.branches):
            yield branch, rows_of(state, slice(number * rows, (number + 1) * rows))


def first_branches(trials: Sequence[Trial]) -> list[Branch]:
    branches = []
    for number, (candidates, batches) in enumerate(trials):
        branches.append(Branch(number, list(range(len(candidates))), [State()] * len(batches)))
    return branches


def split(branches: Iterable[Branch], trials: Sequence[Trial], sites: Sequence[Site]) -> list[list[Branch]]:
    """Part each branch by what its candidates put in these sites. Parts that need the same weights come together."""
    parts: list[tuple[tuple[Variant, ...], Branch]] = []
    for branch in branches:
        positions_by_choice = defaultdict(list)
        for position in branch.candidates:
            candidate = trials[branch.trial].candidates[position]
            positions_by_choice[tuple(candidate.get(site, SOURCE) for site in sites)].append(position)
        for choice, positions in positions_by_choice.items():
            parts.append((choice, Branch(branch.trial, positions, list(branch.states))))

    # Callers list similar candidates side by side, so in their order the fewest weights are swapped.
    parts.sort(key=lambda part: (part[1].trial, part[1].candidates[0]))
    branches_by_choice = defaultdict(list)
    for choice, branch in parts:
        branches_by_choice[choice].append(branch)
    return list(branches_by_choice.values())


def runs_of(alike: list[Branch], trials: Sequence[Trial], most_tokens: int) -> Iterator[Run]:
    """For branches with the same weights. Small batches run as one, which is faster.

    A shared branch runs alone, so that its last bits don't depend on what else is being measured.
    """
    joinable = defaultdict(list)
    for branch in alike:
        joinable[branch.trial, branch if len(branch.candidates) > 1 else None].append(branch)
    for branches in joinable.values():
        candidates, batches = trials[branches[0].trial]
        candidate = candidates[branches[0].candidates[0]]
        for number, batch in enumerate(batches):
            count = max(1, most_tokens // batch.ids.numel())
            for start in range(0, len(branches), count):
                yield Run(candidate, branches[start : start + count], number, batch)


def states_by_candidate(branches: Iterable[Branch], trial: int) -> list[list[State]]:
    states_at: dict[int, list[State]] = {}
    for branch in branches:
        if branch.trial == trial:
            states_at |= dict.fromkeys(branch.candidates, branch.states)
    return [states_at[position] for position in sorted(states_at)]


def rows_of(state: State, rows: slice) -> State:
    return tree_map_only(torch.Tensor, lambda tensor: tensor[rows], state)


def _concatenate(*tensors: Any) -> Any:
    """The same part of several states, which may be None in all of them."""
    if len(tensors) == 1 or not isinstance(tensors[0], torch.Tensor):
        return tensors[0]
    devices = {tensor.device for tensor in tensors}  # Some may have been parked in files.
    return torch.cat([tensor.cpu() for tensor in tensors] if len(devices) > 1 else tensors)

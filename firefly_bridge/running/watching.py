"""Showing what goes into a layer's matrices to whoever needs it: calibration, treatments and diagnosis."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .experts import ExpertCall, Observer
from .modules import Groups, Loaded
from .places import Layer
from .sites import Site


class Seen(NamedTuple):
    """Rows that went into a stack of matrices, and how much each counts: 0 for padding, else a router's weight or 1."""

    rows: Tensor
    shares: Tensor
    groups: Groups


class Traffic(NamedTuple):
    """All the tokens that wait for a layer's experts, while one stack of those is loaded."""

    layer: Layer
    stack: range
    calls: Sequence[tuple[ExpertCall, Tensor]]  # Each with how much its tokens count.
    source_weight: Callable[[Site], Tensor]

    def tokens_of_each_expert(self) -> Tensor:
        tokens = torch.zeros(self.layer.experts.count, device=self.calls[0][1].device)
        for call, mask in self.calls:
            tokens.index_add_(0, call.experts, mask[call.tokens].bool().float())
        return tokens

    def into_layer(self) -> Iterator[Seen]:
        for call, mask in self.calls:
            yield seen_by_one(call.inputs.to(mask.device), mask)

    def into_down(self, changed: Mapping[Site, Tensor]) -> Iterator[Seen]:
        """What the stack's down projections would be given, with these in place of the source's gate or up."""
        weights = {}
        for site in self.layer.entering:
            weight = changed[site] if site in changed else self.source_weight(site)
            weights[str(site.tensor.projection)] = [Loaded(weight)]
        for call, mask in self.calls:
            found = _Collector()
            self.layer.experts.run(call, self.stack, weights, _observer({True: found}, mask))
            yield from found


class _Collector(list[Seen]):
    def add(self, seen: Seen) -> None:
        self.append(seen)


class Watcher(Protocol):
    def add(self, seen: Seen) -> None: ...


class Watched[W: Watcher](NamedTuple):
    """Matrices that take the same inputs, such as gate and up, once they have seen all of the text."""

    stack: range  # Which of each site's matrices.
    watcher: W
    weights: dict[Site, Tensor]  # The source's, as [matrices, rows, columns].
    traffic: Traffic | None = None  # If they are experts.


class Watch[W: Watcher](NamedTuple):
    """Which sites to watch, and how to make a watcher for some of a site's matrices."""

    sites: Collection[Site]
    make_watcher: Callable[[Site, range], W]


class LinearWatch[W: Watcher]:
    """For a layer's plain linear layers. Those that are given the very same tensor share a watcher."""

    def __init__(self, watch: Watch[W], sites: Sequence[Site]) -> None:
        self._watch = watch
        self._sites = [site for site in sites if site in watch.sites]
        self._leader_of: dict[Site, Site] = {}
        self._watchers: dict[Site, W] = {}
        self._before_experts: set[Site] = set()

    @contextmanager
    def observing(self, mask: Tensor, is_resumed: bool) -> Iterator[None]:
        """`mask` says which tokens count. A resumed pass repeats some of the layer, which is not seen twice."""
        inputs_of_leaders: dict[Site, Tensor] = {}

        def observe(site: Site, inputs: Tensor) -> None:
            if not is_resumed:
                self._before_experts.add(site)
            elif site in self._before_experts:
                return
            if site not in self._leader_of:
                same = [leader for leader, its_inputs in inputs_of_leaders.items() if its_inputs is inputs]
                self._leader_of[site] = same[0] if same else site
                inputs_of_leaders.setdefault(self._leader_of[site], inputs)
            if self._leader_of[site] is site:
                self._watcher_of(site).add(seen_by_one(inputs, mask))

        for site in self._sites:
            vars(site.module)["observer"] = partial(observe, site)
        try:
            yield
        finally:
            for site in self._sites:
                del vars(site.module)["observer"]

    def results(self, weight_of: Callable[[Site], Tensor]) -> Iterator[Watched[W]]:
        for leader in dict.fromkeys(self._leader_of.get(site, site) for site in self._sites):
            siblings = [site for site in self._sites if self._leader_of.get(site, site) is leader]
            weights = {site: weight_of(site)[None] for site in siblings}
            yield Watched(range(1), self._watcher_of(leader), weights)
            del self._watchers[leader]

    def _watcher_of(self, site: Site) -> W:
        if site not in self._watchers:
            self._watchers[site] = self._watch.make_watcher(site, range(1))
        return self._watchers[site]


class StackWatch[W: Watcher]:
    """For one stack of a layer's experts."""

    def __init__(self, watch: Watch[W], sites: Sequence[Site], stack: range) -> None:
        self._stack = stack
        self._sites: dict[bool, list[Site]] = {}  # By whether they are the down projection.
        for site in sites:
            if site in watch.sites:
                self._sites.setdefault(site.tensor.projection == "down", []).append(site)
        self._watchers = {is_down: watch.make_watcher(its[0], stack) for is_down, its in self._sites.items()}

    def observer(self, mask: Tensor) -> Observer:
        return _observer(self._watchers, mask)

    def results(self, traffic: Traffic) -> Iterator[Watched[W]]:
        """Gate and up come before down."""
        for is_down, sites in sorted(self._sites.items()):
            weights = {site: traffic.source_weight(site) for site in sites}
            yield Watched(self._stack, self._watchers.pop(is_down), weights, traffic)


def _observer(watchers: Mapping[bool, Watcher], mask: Tensor) -> Observer:
    """The watchers are by whether they are for the down projection."""

    def observe(is_down: bool, rows: Tensor, tokens: Tensor, shares: Tensor, groups: Groups) -> None:
        if is_down in watchers:
            watchers[is_down].add(Seen(rows, shares.float() * mask[tokens], groups))

    return observe


def seen_by_one(inputs: Tensor, mask: Tensor) -> Seen:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) % len(mask) == 0:  # A matrix that runs once a head sees several rows a token.
        shares = mask.float().repeat_interleave(len(rows) // len(mask))
    else:  # Its rows can't be matched to tokens.
        shares = torch.ones(len(rows), device=rows.device)
    ends = torch.full((1,), len(rows), dtype=torch.int32, device=rows.device)
    return Seen(rows, shares, Groups([len(rows)], ends))

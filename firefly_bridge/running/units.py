"""Choosing the sites to measure, and grouping them into units. The audit and `firefly` both do it here."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from orcasaq.errors import OrcaError

from .runner import Runner
from .sites import Site

_PROJECTIONS = (None, "gate", "up", "down")


class Chosen(NamedTuple):
    sites: list[Site]  # In forward order.
    skipped: dict[Site, str]  # With the reason for each.


def in_forward_order(runner: Runner, sites: Iterable[Site]) -> list[Site]:
    position_of = {module: position for position, module in enumerate(runner.model.modules())}
    return sorted(sites, key=lambda site: (position_of[site.module], _PROJECTIONS.index(site.tensor.projection)))


def layer_matrices(runner: Runner) -> list[Site]:
    """Every linear layer inside a decoder layer but the routers, in forward order."""
    sites = [site for site in runner.sites if site.matrices and site.tensor.layer is not None]
    return in_forward_order(runner, [site for site in sites if site.tensor.role != "router"])


def choose_sites(sites: Iterable[Site], obstacle_of: Callable[[Site], str | None], nothing_left: str) -> Chosen:
    """Raises, beginning with `nothing_left`, unless some site has no obstacle."""
    chosen = Chosen([], {})
    for site in sites:
        if obstacle := obstacle_of(site):
            chosen.skipped[site] = obstacle
        else:
            chosen.sites.append(site)
    if not chosen.sites:
        raise OrcaError(f"{nothing_left}: {next(iter(chosen.skipped.values()), 'it has no matrices')}")
    return chosen


def group_sites[Key: Hashable](sites: Iterable[Site], key_of: Callable[[Site], Key]) -> dict[Key, list[Site]]:
    groups = defaultdict(list)
    for site in sites:
        groups[key_of(site)].append(site)
    return dict(groups)

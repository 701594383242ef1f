"""The units of an audit: one role in one layer, or in a band of layers."""

from collections import defaultdict
from typing import NamedTuple

from orcasaq.planning.plan import Build

from ..running.runner import Runner
from ..running.sites import Site
from ..running.variants import stored_forms
from ..schemes import Scheme


class Unit(NamedTuple):
    role: str
    layers: range
    sites: tuple[Site, ...]

    @property
    def name(self) -> str:
        first, last = self.layers[0], self.layers[-1]
        return f"{self.role}, layer {first}" if first == last else f"{self.role}, layers {first}-{last}"


def measurable_sites(runner: Runner, prior: Build, scheme: Scheme | None) -> tuple[list[Site], dict[str, str]]:
    """The sites to measure, and the reason for each planned tensor that isn't among them."""
    owners = {form.name: site for site in runner.sites for form in stored_forms(site, runner.layout)}
    sites: dict[Site, None] = {}
    skipped = {}
    for tensor in (entry.tensor for entry in prior.entries if entry.quant):
        site = owners.get(tensor.name)
        if site is None or tensor.layer is None:
            skipped[tensor.path] = "it is not part of a decoder layer that runs on text"
        elif scheme and (obstacle := scheme.obstacle(site, runner.layout)):
            skipped[tensor.path] = obstacle
        else:
            sites[site] = None
    return list(sites), skipped


def make_units(sites: list[Site], depth: int, band: int) -> list[Unit]:
    groups = defaultdict(list)
    for site in sites:
        groups[(site.tensor.layer or 0) // band * band, site.tensor.fine_role].append(site)
    return [
        Unit(role, range(first, min(depth, first + band)), tuple(held))
        for (first, role), held in sorted(groups.items())
    ]


def prior_role(site: Site) -> str:
    """The coarser roles that the OrcaSAQ method ranks."""
    tensor = site.tensor
    return tensor.fine_role.partition(".")[2] if tensor.role in ("routed", "dense") else tensor.role

"""The units of an audit: one role in one layer, or in a band of layers."""

from collections import defaultdict
from typing import NamedTuple

from orcasaq.errors import OrcaError, OverBudget
from orcasaq.planning.copying import is_copied_at

from ..running.sites import Site
from ..running.variants import stored_forms
from .probes import probed_quants
from .request import Subject


class Unit(NamedTuple):
    """Sites that are measured together, and get one width from the fit."""

    role: str
    layers: range
    sites: tuple[Site, ...]


def measurable_sites(subject: Subject) -> tuple[list[Site], dict[str, str]]:
    """The sites to measure, and the reason for each module that the prior quantizes and that isn't among them."""
    layout = subject.prior.layout
    site_of = {}
    for its_site in subject.runner.sites:
        for form in stored_forms(its_site, layout):
            site_of[form.name] = its_site

    probed, _ = probed_quants(subject.prior)
    sites = []
    skipped = {}
    for entry in subject.prior.entries:
        if not entry.quant:
            continue
        site = site_of.get(entry.tensor.name)
        if site is None or entry.tensor.layer is None:
            skipped[entry.tensor.path] = "it is not part of a decoder layer that runs on text"
        elif not subject.scheme and is_copied_at(layout, entry.tensor, probed.bits):
            skipped[entry.tensor.path] = "it is copied from the source with no error at this width"
        elif subject.scheme and (obstacle := subject.scheme.obstacle(site, layout)):
            skipped[entry.tensor.path] = obstacle
        else:
            sites.append(site)
    if not sites:
        raise OrcaError(f"nothing can be measured: {next(iter(skipped.values()))}")
    return list(dict.fromkeys(sites)), skipped  # A site can hold several of a build's tensors.


def units_within(sites: list[Site], depth: int, max_measurements: int, other_measurements: int) -> list[Unit]:
    """The finest units that leave room for the audit's other measurements. A limit of 0 is no limit."""
    for band in range(1, depth + 1):
        units = _in_bands(sites, depth, band)
        needed = len(units) + other_measurements
        if not max_measurements or needed <= max_measurements:
            return units
    raise OverBudget(f"this audit needs at least {needed} measurements, and --max-measurements is {max_measurements}")


def _in_bands(sites: list[Site], depth: int, band: int) -> list[Unit]:
    """A unit for each role in each run of `band` layers."""
    groups = defaultdict(list)
    for site in sites:
        layer = site.tensor.layer or 0
        first_layer = layer - layer % band
        groups[first_layer, site.tensor.fine_role].append(site)
    units = []
    for (first_layer, role), its_sites in sorted(groups.items()):
        layers = range(first_layer, min(depth, first_layer + band))
        units.append(Unit(role, layers, tuple(its_sites)))
    return units

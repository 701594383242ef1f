"""The units of an audit: one role in one layer, in a band of layers, or outside the layers."""

from typing import NamedTuple

from orcasaq.errors import OverBudget
from orcasaq.planning.copying import is_copied_at

from ..running.sites import Site
from ..running.units import choose_sites, group_sites
from .probes import probed_quants
from .request import Subject


class Unit(NamedTuple):
    """Sites that are measured together."""

    role: str
    layers: range  # Empty for the head and the embedding.
    sites: tuple[Site, ...]


def measurable_sites(subject: Subject) -> tuple[list[Site], dict[str, str]]:
    """The sites to measure, and the reason for each module that a fit may quantize and that isn't among them."""
    layout = subject.reach.layout
    quantized = {entry.tensor: None for entry in subject.reach.entries if entry.quant}
    sites = [site for site in subject.runner.sites if any(form in quantized for form in site.forms)]
    probed, _ = probed_quants(subject.reach)

    def obstacle_of(site: Site) -> str | None:
        if subject.scheme and site.tensor.layer is None:
            return "torchao's schemes are for the matrices of decoder layers"
        if subject.scheme:
            return subject.scheme.obstacle(site, layout)
        if all(is_copied_at(layout, form, probed.bits) for form in site.forms if form in quantized):
            return "it is copied from the source with no error at this width"
        return None

    chosen = choose_sites(sites, obstacle_of, "nothing can be measured")
    in_model = {form for site in sites for form in site.forms}
    skipped = {form.path: "it doesn't run on text" for form in quantized if form not in in_model}
    for site, reason in chosen.skipped.items():
        skipped |= {form.path: reason for form in site.forms}
    return chosen.sites, skipped


def units_within(subject: Subject, sites: list[Site], max_measurements: int, other_measurements: int) -> list[Unit]:
    """The finest units that leave room for the audit's other measurements. A limit of 0 is no limit."""
    depth = len(subject.runner.layers)
    for band in range(1, depth + 1):
        units = _in_bands(subject, sites, band)
        needed = len(units) + other_measurements
        if not max_measurements or needed <= max_measurements:
            return units
    raise OverBudget(f"this audit needs at least {needed} measurements, and --max-measurements is {max_measurements}")


def _in_bands(subject: Subject, sites: list[Site], band: int) -> list[Unit]:
    """A unit for each role in each run of `band` layers. Those outside the layers come last."""
    depth = len(subject.runner.layers)

    def key_of(site: Site) -> tuple[int, str]:
        layer = site.tensor.layer
        if layer is None:
            return depth, "head" if site is subject.runner.places.head else site.tensor.fine_role
        return layer - layer % band, site.tensor.fine_role

    units = []
    for (first_layer, role), its_sites in sorted(group_sites(sites, key_of).items()):
        units.append(Unit(role, range(first_layer, min(depth, first_layer + band)), tuple(its_sites)))
    return units

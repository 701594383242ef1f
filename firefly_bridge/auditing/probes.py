"""The weights that an audit tries, a few sites at a time.

MLX's widths come from plans, so what is measured is what `convert` would write.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from orcasaq.formats.quant import BITS, Quant
from orcasaq.planning.entries import Entry
from orcasaq.planning.pinning import pinned
from orcasaq.planning.plan import Build
from orcasaq.planning.selection import Selection
from orcasaq.rounding.methods import Rounding

from ..running.sites import Site
from ..running.variants import Candidate, planned_candidate
from ..schemes import Scheme
from .request import Subject

_FLOAT_BYTES = 2


@dataclass(frozen=True, kw_only=True)
class Probe:
    """Each site quantized, the same a step wider, and what that step costs."""

    name: str  # Of the narrow format or the scheme.
    rounding: Rounding  # What the narrow format gets.
    narrow: Candidate
    wide: Candidate | None  # None for the source's own weights.
    step_bytes: dict[Site, int]
    entries: dict[Site, list[Entry]]  # Of the narrow format. A scheme has none.

    def entries_at(self, sites: Iterable[Site]) -> list[Entry]:
        return list(dict.fromkeys(entry for site in sites for entry in self.entries[site]))

    def narrow_at(self, sites: Iterable[Site]) -> Candidate:
        """The source, with only these sites quantized."""
        return {site: self.narrow[site] for site in sites}

    def wide_at(self, sites: Iterable[Site]) -> Candidate | None:
        if self.wide is None:
            return None
        return {site: self.wide[site] for site in sites if site in self.wide}  # The rest are exact copies.


def make_probe(subject: Subject, sites: list[Site]) -> Probe:
    if subject.scheme:
        return _scheme_probe(subject, subject.scheme, sites)
    return _width_probe(subject, sites)


def probed_quants(prior: Build) -> tuple[Quant, Quant]:
    """The base width and the next. The widest has no next, so the step up to it stands in."""
    rung = min(BITS.index(prior.bits), len(BITS) - 2)
    group_size = prior.policy.group_size_at(prior.bits)
    return Quant(BITS[rung], group_size), Quant(BITS[rung + 1], group_size)


def all_at(subject: Subject, quant: Quant) -> Build:
    """All that a fit may quantize, in this format. The base width stays."""
    prior = subject.reach
    quants = {entry.tensor: quant for entry in prior.entries if entry.quant}
    policy = pinned(prior, quants, prior.policy.name, f"All at {quant}.")
    return Build.at(Selection(prior.layout, policy), prior.bits, subject.asked.rounding)


def entries_by_site(build: Build, sites: Iterable[Site]) -> dict[Site, list[Entry]]:
    """The entries of each site's quantized tensors."""
    quantized = {entry.tensor.name: entry for entry in build.entries if entry.quant}
    entries = {}
    for site in sites:
        names = [form.name for form in site.forms]
        entries[site] = [quantized[name] for name in names if name in quantized]
    return entries


def _width_probe(subject: Subject, sites: list[Site]) -> Probe:
    narrow_quant, wide_quant = probed_quants(subject.reach)
    narrow = all_at(subject, narrow_quant)
    wide = all_at(subject, wide_quant)
    narrow_entries = entries_by_site(narrow, sites)
    wide_entries = entries_by_site(wide, sites)
    step_bytes = {}
    for site in sites:
        step_bytes[site] = _nbytes(wide_entries[site]) - _nbytes(narrow_entries[site])
    return Probe(
        name=str(narrow_quant),
        rounding=narrow.rounding,
        narrow=planned_candidate(narrow, sites),
        wide=planned_candidate(wide, sites),
        step_bytes=step_bytes,
        entries=narrow_entries,
    )


def _scheme_probe(subject: Subject, scheme: Scheme, sites: list[Site]) -> Probe:
    narrow = {}
    step_bytes = {}
    for site in sites:
        narrow[site] = scheme.variant(site, subject.reach.layout)
        weights = sum(tensor.size for tensor in site.tensors)
        step_bytes[site] = _FLOAT_BYTES * weights - scheme.exact_bytes(site)
    return Probe(
        name=scheme.name, rounding=subject.reach.rounding, narrow=narrow, wide=None, step_bytes=step_bytes, entries={}
    )


def _nbytes(entries: list[Entry]) -> int:
    return sum(entry.nbytes for entry in entries)

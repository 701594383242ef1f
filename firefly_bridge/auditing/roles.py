"""What a wider format buys in each of the roles that the OrcaSAQ method ranks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..bootstrap import Estimate
from ..running.sites import Site
from ..running.units import group_sites
from ..running.variants import Candidate
from .ledger import Score
from .probes import Probe

GIGABYTE = 1e9


class Payoff(NamedTuple):
    """One role quantized alone, and what a step wider costs and saves."""

    narrow: Score
    bytes_spent: int
    kl_saved_per_gb: Estimate


def sites_by_role(sites: list[Site]) -> dict[str, list[Site]]:
    """Of the decoder layers. These roles are coarser than a unit's: routed and dense MLPs are `down` and `gate_up`."""

    def role_of(site: Site) -> str:
        role: str = site.tensor.role
        return site.tensor.fine_role.removeprefix(f"{role}.") if role in ("routed", "dense") else role

    return group_sites([site for site in sites if site.tensor.layer is not None], role_of)


def role_candidates(roles: dict[str, list[Site]], probe: Probe) -> dict[tuple[str, str], Candidate]:
    candidates = {}
    for role, sites in roles.items():
        candidates[role, "narrow"] = probe.narrow_at(sites)
        if wide := probe.wide_at(sites):
            candidates[role, "wide"] = wide
    return candidates


def payoffs_of(roles: dict[str, list[Site]], probe: Probe, scores: Mapping[Any, Score]) -> dict[str, Payoff]:
    payoffs = {}
    for role, sites in roles.items():
        narrow = scores[role, "narrow"]
        kl_saved = narrow.kl  # All of it, if the step is to the source's own weights.
        if (role, "wide") in scores:
            kl_saved = narrow.kl - scores[role, "wide"].kl
        bytes_spent = sum(probe.step_bytes[site] for site in sites)
        payoffs[role] = Payoff(narrow, bytes_spent, kl_saved * GIGABYTE / max(1, bytes_spent))
    return payoffs

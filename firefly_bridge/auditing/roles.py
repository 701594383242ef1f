"""What a wider format buys in each of the roles that the OrcaSAQ method ranks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..bootstrap import Estimate
from ..running.sites import Site
from ..texts import Batch
from .ledger import Ledger, Score
from .probes import Probe

GIGABYTE = 1e9


class Payoff(NamedTuple):
    """One role quantized alone, and what a step wider costs and saves."""

    narrow: Score
    bytes_spent: int
    kl_saved_per_gb: Estimate


def sites_by_role(sites: list[Site]) -> dict[str, list[Site]]:
    """These roles are coarser than a unit's: routed and dense MLPs count only as `down` and `gate_up`."""
    roles = defaultdict(list)
    for site in sites:
        role: str = site.tensor.role
        if role in ("routed", "dense"):
            role = site.tensor.fine_role.removeprefix(f"{role}.")
        roles[role].append(site)
    return dict(roles)


def measure_roles(
    roles: dict[str, list[Site]], probe: Probe, ledger: Ledger, batches: Sequence[Batch]
) -> dict[str, Payoff]:
    candidates = {}
    for role, sites in roles.items():
        candidates[role, "narrow"] = probe.narrow_at(sites)
        if wide := probe.wide_at(sites):
            candidates[role, "wide"] = wide
    scores = ledger.scores("Roles", candidates, batches)

    payoffs = {}
    for role, sites in roles.items():
        narrow = scores[role, "narrow"]
        kl_saved = narrow.kl  # All of it, if the step is to the source's own weights.
        if (role, "wide") in scores:
            kl_saved = narrow.kl - scores[role, "wide"].kl
        bytes_spent = sum(probe.step_bytes[site] for site in sites)
        payoffs[role] = Payoff(narrow, bytes_spent, kl_saved * GIGABYTE / bytes_spent)
    return payoffs

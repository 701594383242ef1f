"""Fitting a policy, and measuring it against the prior on text that the fit didn't see."""

from collections.abc import Sequence
from typing import NamedTuple

from orcasaq.formats.quant import BITS
from orcasaq.planning.plan import Build
from orcasaq.planning.policy import load_policy
from orcasaq.planning.selection import Selection

from ..running.variants import planned_candidate
from .allocate import allocate, list_options
from .ledger import Ledger, Score
from .report import PolicyKind
from .request import Subject
from .units import Unit
from .verdicts import judge

MOST_POLICIES = 9  # Uniform, prior and fitted, at up to three base widths.


class Contender(NamedTuple):
    """A policy at one base width, measured whole."""

    kind: PolicyKind
    build: Build
    score: Score


class Fit(NamedTuple):
    """Every contender, and the two at the audited base width that decide."""

    frontier: list[Contender]
    prior: Contender
    fitted: Contender

    @property
    def wins(self) -> bool:
        """Whether the fit beats the prior beyond noise."""
        kl_saved = self.prior.score.kl - self.fitted.score.kl
        return judge(kl_saved) == "supported"


def fit_policy(subject: Subject, unit_scores: dict[Unit, Score], ledger: Ledger) -> Fit:
    builds = _plan_contenders(subject, unit_scores)
    candidates = {key: planned_candidate(build, subject.runner.sites) for key, build in builds.items()}
    scores = ledger.scores("Policies", candidates, subject.held_out.batches)
    contenders = {}
    for (kind, base), build in builds.items():
        contenders[kind, base] = Contender(kind, build, scores[kind, base])
    audited_base = subject.prior.bits
    return Fit(list(contenders.values()), contenders["prior", audited_base], contenders["fitted", audited_base])


def _plan_contenders(subject: Subject, unit_scores: dict[Unit, Score]) -> dict[tuple[PolicyKind, int], Build]:
    options = list_options(subject, {unit: score.kl.value for unit, score in unit_scores.items()})
    uniform = Selection(subject.prior.layout, load_policy("uniform"))
    as_given = Selection(subject.prior.layout, subject.prior.policy)
    builds: dict[tuple[PolicyKind, int], Build] = {}
    for base in _bases_around(subject.prior):
        prior = Build.at(as_given, base, subject.rounding)
        tensor_bytes = prior.tensor_bytes if subject.byte_limit is None else subject.byte_limit
        builds["uniform", base] = Build.at(uniform, base, subject.rounding)
        builds["prior", base] = prior
        builds["fitted", base] = allocate(prior, options, tensor_bytes, subject.rounding)
    return builds


def _bases_around(prior: Build) -> Sequence[int]:
    """The prior's base width and its neighbours, unless its policy has only the one."""
    if prior.policy.base_bits:
        return [prior.bits]
    rung = BITS.index(prior.bits)
    return BITS[max(0, rung - 1) : rung + 2]

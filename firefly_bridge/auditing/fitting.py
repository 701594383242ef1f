"""Fitting policies to measured sensitivity, and judging them against the priors on text that the fit didn't see."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from orcasaq.planning.plan import Build
from orcasaq.planning.policy import Rule, load_policy
from orcasaq.planning.selection import Selection
from orcasaq.planning.sensitivity import Sensitivity
from orcasaq.planning.sizing import Sizer
from orcasaq.planning.tensors import ModelTensor

from .ledger import Score
from .probes import Probe
from .report import PolicyKind
from .request import Subject, opened_up
from .units import Unit
from .verdicts import judge

POLICIES_FOR_EACH_BUILD = 3
# One layer's figure from a short text is pulled toward that of its role. A high one shows that the layer matters, but
# a low one only that this text didn't need it.
TRUST_IN_A_HIGH_FIGURE = 0.8
TRUST_IN_A_LOW_FIGURE = 0.5
_LEAST_KL = 1e-9  # A unit that measured as nothing still prefers less error.

Contenders = dict[tuple[str, PolicyKind], Build]  # By the build's name, and the kind of policy.


class Contender(NamedTuple):
    """A policy for one width, size or Mac, measured whole."""

    kind: PolicyKind
    build: Build
    score: Score


class Fit(NamedTuple):
    """For one width, size or Mac."""

    uniform: Contender
    prior: Contender
    fitted: Contender

    @property
    def wins(self) -> bool:
        """Whether the fit beats the prior beyond noise."""
        kl_saved = self.prior.score.kl - self.fitted.score.kl
        return judge(kl_saved) == "supported"


def plan_contenders(subject: Subject, probe: Probe, unit_scores: Mapping[Unit, Score]) -> Contenders:
    """A width is fitted to its prior's size, and a Mac or a size to its room."""
    plan = subject.plan
    sensitivity = _measured_sensitivity(subject, probe, unit_scores)
    opened = opened_up(plan.policy)
    uniform = Selection(plan.layout, load_policy("uniform"))
    builds: Contenders = {}
    for prior in plan.builds:
        changes = {"base_bits": prior.bits, "group_size": {}, "rules": (*opened.rules, Rule(flexible=True))}
        sizer = Sizer(Selection(plan.layout, opened.model_copy(update=changes)), subject.rounding, sensitivity)
        chosen = sizer.choose(plan.rooms.get(prior.name, prior.loaded_bytes))
        fitted = prior
        if chosen is not None:
            fitted = sizer.build(chosen, "fitted", f"Fitted to {prior.name} by an audit of {plan.policy.name}.")
        builds[prior.name, "uniform"] = Build.at(uniform, prior.bits, subject.rounding)
        builds[prior.name, "prior"] = prior
        builds[prior.name, "fitted"] = replace(fitted, target=prior.target)
    return builds


def fits_of(builds: Contenders, scores: Mapping[tuple[str, PolicyKind], Score]) -> list[Fit]:
    contenders = defaultdict(list)
    for (name, kind), build in builds.items():
        contenders[name].append(Contender(kind, build, scores[name, kind]))
    return [Fit(*its_contenders) for its_contenders in contenders.values()]


def _measured_sensitivity(subject: Subject, probe: Probe, unit_scores: Mapping[Unit, Score]) -> Sensitivity:
    """The data-free expectation, scaled in each unit to what was measured. Within a unit it keeps its proportions."""
    layout = subject.plan.layout
    expectation = Sensitivity(layout)
    entries = {unit: probe.entries_at(unit.sites) for unit in unit_scores}
    expected = {unit: expectation.expected_kl(entries[unit]) for unit in unit_scores}
    measured = {unit: max(_LEAST_KL, score.kl.value) for unit, score in unit_scores.items()}
    factors: dict[ModelTensor, float] = {}
    for unit, factor in factors_by_unit(measured, expected).items():
        factors |= {entry.tensor: factor for entry in entries[unit]}
    return Sensitivity(layout, factors, default_factor=_ratio(list(measured), measured, expected))


def factors_by_unit(measured: Mapping[Unit, float], expected: Mapping[Unit, float]) -> dict[Unit, float]:
    """How many times its expected KL each unit is taken to have."""
    factors = {}
    for unit in measured:
        of_role = _ratio([other for other in measured if other.role == unit.role], measured, expected)
        own = _ratio([unit], measured, expected)
        trust = TRUST_IN_A_HIGH_FIGURE if own > of_role else TRUST_IN_A_LOW_FIGURE
        factors[unit] = trust * own + (1 - trust) * of_role
    return factors


def _ratio(units: list[Unit], measured: Mapping[Unit, float], expected: Mapping[Unit, float]) -> float:
    return sum(measured[unit] for unit in units) / max(_LEAST_KL, sum(expected[unit] for unit in units))

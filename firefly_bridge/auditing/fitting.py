"""Fitting policies to measured sensitivity, and judging them against the priors on text that the fit didn't see."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orcasaq.planning.choosing import with_options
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
# One layer's figure from a short text is noisy, so it is pulled toward that of its role. A layer that the text didn't
# need at all then loses about one bit, and no more.
TRUST_IN_LAYER = 0.8
_LEAST_KL = 1e-9  # A unit that measured as nothing still prefers less error.
_OVERFLOWED_KL = 100.0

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
        flexible = with_options(opened.model_copy(update=changes), subject.asked)
        sizer = Sizer(Selection(plan.layout, flexible), subject.asked.rounding, sensitivity)
        chosen = sizer.choose(plan.rooms.get(prior.name, prior.loaded_bytes))
        fitted = prior
        if chosen is not None:
            fitted = sizer.build(chosen, "fitted", f"Fitted to {prior.name} by an audit of {plan.policy.name}.")
        builds[prior.name, "uniform"] = Build.at(uniform, prior.bits, subject.asked.rounding)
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
    measured = with_windows_alike({unit: score.window_kls for unit, score in unit_scores.items()})
    factors: dict[ModelTensor, float] = {}
    for unit, factor in factors_by_unit(measured, expected).items():
        factors |= {entry.tensor: factor for entry in entries[unit]}
    return Sensitivity(layout, factors, default_factor=_ratio(list(measured), measured, expected))


def with_windows_alike(window_kls: Mapping[Unit, Sequence[float]]) -> dict[Unit, float]:
    """Each unit's KL if every window were as fragile as the typical one. One can be ten times as fragile as another."""
    kls = np.array(list(window_kls.values()), float)  # [units, windows]
    kls = np.nan_to_num(kls, nan=_OVERFLOWED_KL, posinf=_OVERFLOWED_KL).clip(_LEAST_KL)
    fragilities = kls.sum(0)
    shares = (kls / fragilities).mean(1)
    return dict(zip(window_kls, (shares * np.median(fragilities)).tolist()))


def factors_by_unit(measured: Mapping[Unit, float], expected: Mapping[Unit, float]) -> dict[Unit, float]:
    """How many times its expected KL each unit is taken to have."""
    factors = {}
    for unit in measured:
        of_role = _ratio([other for other in measured if other.role == unit.role], measured, expected)
        factors[unit] = TRUST_IN_LAYER * _ratio([unit], measured, expected) + (1 - TRUST_IN_LAYER) * of_role
    return factors


def _ratio(units: list[Unit], measured: Mapping[Unit, float], expected: Mapping[Unit, float]) -> float:
    return sum(measured[unit] for unit in units) / max(_LEAST_KL, sum(expected[unit] for unit in units))

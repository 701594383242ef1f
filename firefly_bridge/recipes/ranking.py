"""Putting units in order, from the one that most deserves to stay in high precision."""

from typing import NamedTuple, TypedDict

from .experiment import Experiment
from .treatments import Treatments


class RankedUnit(TypedDict):
    unit: str
    sensitivity: float
    raw_divergence: float
    n_linears: int


class Ranking(NamedTuple):
    full_divergence: float  # With every unit quantized.
    units: list[RankedUnit]  # The most sensitive first.

    def top(self, k: int) -> list[str]:
        return [ranked["unit"] for ranked in self.units[:k]]


class GreedyPath(NamedTuple):
    full_divergence: float
    kept: list[str]  # In the order that they were chosen.
    divergences: list[float]  # After each choice.


def rank(experiment: Experiment, strategy: str, treatments: Treatments = ()) -> Ranking:
    """By the divergence that a unit causes when quantized alone (isolated), or removes when kept alone (marginal)."""
    is_isolated = strategy == "isolated"
    if is_isolated:
        selections = list(experiment.units.values())
    else:
        selections = [experiment.all_but([unit]) for unit in experiment.units]
    full, *divergences = experiment.divergences([experiment.sites, *selections], treatments)
    units = []
    for (unit, sites), divergence in zip(experiment.units.items(), divergences):
        sensitivity = divergence if is_isolated else max(0.0, full - divergence)
        units.append(RankedUnit(unit=unit, sensitivity=sensitivity, raw_divergence=divergence, n_linears=len(sites)))
    units.sort(key=lambda ranked: -ranked["sensitivity"])
    return Ranking(full, units)


def keep_greedily(experiment: Experiment, rounds: int, treatments: Treatments) -> GreedyPath:
    """Each round keeps the one further unit that lowers the divergence most."""
    (full,) = experiment.divergences([experiment.sites], treatments)
    path = GreedyPath(full, kept=[], divergences=[])
    for number in range(1, rounds + 1):
        remaining = [unit for unit in experiment.units if unit not in path.kept]
        selections = [experiment.all_but([*path.kept, unit]) for unit in remaining]
        divergences = experiment.divergences(selections, treatments, f"Round {number} of {rounds}")
        lowest = min(divergences)
        path.kept.append(remaining[divergences.index(lowest)])
        path.divergences.append(lowest)
    return path

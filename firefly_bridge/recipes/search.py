"""Which units to keep in high precision. Reports have Firefly's keys, and a few more.

Throughout, k is the number of units kept, from the top of a ranking. A report's point describes the recipe for one k.
"""

import math
from collections.abc import Sequence
from typing import Any

from orcasaq.errors import OrcaError, OverBudget

from .bar import Bar
from .diagnosis import dominant_unit
from .experiment import Experiment
from .exports import Exports
from .metrics import Metric
from .pareto import pareto
from .ranking import keep_greedily, rank
from .sizes import exact_bytes, memory_bytes
from .treatments import Treatments

RANKING_STRATEGIES = ("isolated", "marginal")
CURVE_STRATEGIES = (*RANKING_STRATEGIES, "greedy")


def sensitivity(experiment: Experiment, strategy: str, keep: int, max_measurements: int = 0) -> dict[str, Any]:
    _check_strategy(strategy, RANKING_STRATEGIES)
    _check_budget(len(experiment.units) + 1, max_measurements)
    ranking = rank(experiment, strategy)
    return _heading(experiment, strategy) | {
        "full_quant_divergence": ranking.full_divergence,
        "output_tap": "final_norm",
        "keep_high_precision": ranking.top(keep),
        "units": ranking.units,
        "findings": dominant_unit(ranking.units),
    }


def measurement_count(units: int, strategy: str, ks: Sequence[int]) -> int:
    """For a recovery curve. One measurement has every unit quantized."""
    if strategy == "greedy":
        return 1 + sum(units - kept for kept in range(max(ks)))
    return 1 + units + len(ks)


def recovery_curve(
    experiment: Experiment,
    strategy: str,
    k_values: Sequence[int],
    target: float,
    max_measurements: int,
    treatments: Treatments,
    exports: Exports,
) -> dict[str, Any]:
    """What each k recovers. It recommends the first that recovers `target`, or else the largest."""
    units = len(experiment.units)
    ks = sorted({k for k in k_values if 0 < k < units})
    if not ks:
        raise OrcaError(f"--k-values needs a number from 1 to {units - 1}, as there are {units} units")
    _check_strategy(strategy, CURVE_STRATEGIES)
    _check_budget(measurement_count(units, strategy, ks), max_measurements)
    exports.check(experiment, treatments)

    if strategy == "greedy":
        path = keep_greedily(experiment, max(ks), treatments)
        full = path.full_divergence
        order = path.kept
        divergences = [path.divergences[k - 1] for k in ks]
    else:
        ranking = rank(experiment, strategy, treatments)
        full = ranking.full_divergence
        order = ranking.top(max(ks))
        selections = [experiment.all_but(order[:k]) for k in ks]
        divergences = experiment.divergences(selections, treatments)

    curve = []
    for k, divergence in zip(ks, divergences):
        point = _point(experiment, order[:k])
        point["output_divergence"] = divergence
        point["recovery"] = max(0.0, 1 - divergence / full) if full > 0 else 1.0
        curve.append(point)
    on_target = [point for point in curve if point["recovery"] >= target]
    recommended = on_target[0] if on_target else curve[-1]

    result = {
        "recovery": recommended["recovery"],
        "memory_bytes": recommended["memory_bytes"],
        "exact_bytes": recommended["exact_bytes"],
        "divergence": recommended["output_divergence"],
    }
    exports.write(experiment, experiment.all_but(recommended["kept_units"]), treatments, result)
    report = _heading(experiment, strategy) | _frontier(experiment, curve, divergences)
    return report | {
        "full_quant_divergence": full,
        "recovery_target": target,
        "recommended_k": recommended["k"],
        "curve": curve,
    }


def meet_bar(
    experiment: Experiment,
    strategy: str,
    bar: Bar,
    metric: Metric,
    max_measurements: int,
    treatments: Treatments,
    exports: Exports,
) -> dict[str, Any]:
    """The fewest top-ranked units to keep, by binary search."""
    units = len(experiment.units)
    to_rank = units + 1
    to_bisect = 2 + max(1, math.ceil(math.log2(units)))  # Both ends, and then the halvings.
    _check_strategy(strategy, RANKING_STRATEGIES)
    _check_budget(to_rank + to_bisect, max_measurements)
    exports.check(experiment, treatments)
    order = rank(experiment, strategy, treatments).top(units)
    value_at: dict[int, float] = {}

    def evaluate(ks: list[int]) -> None:
        experiment.measurements += len(ks)
        candidates = [experiment.candidate(experiment.all_but(order[:k]), treatments) for k in ks]
        value_at.update(zip(ks, metric.values(candidates)))

    evaluate([units, 0])
    baseline = value_at[units]
    threshold = bar.threshold(baseline, metric)
    failing_k = 0
    passing_k = 0 if metric.passes(value_at[0], threshold) else units
    while passing_k - failing_k > 1:
        middle = (failing_k + passing_k) // 2
        evaluate([middle])
        if metric.passes(value_at[middle], threshold):
            passing_k = middle
        else:
            failing_k = middle

    point_at: dict[int, dict[str, Any]] = {}
    for k, value in sorted(value_at.items()):
        point_at[k] = _point(experiment, order[:k]) | {"metric": value, "passes": metric.passes(value, threshold)}
    chosen = point_at[passing_k]
    result = {
        "metric": metric.name,
        "value": chosen["metric"],
        "threshold": threshold,
        "memory_bytes": chosen["memory_bytes"],
        "exact_bytes": chosen["exact_bytes"],
    }
    exports.write(experiment, experiment.all_but(chosen["kept_units"]), treatments, result)

    points = list(point_at.values())
    losses = [metric.loss(point["metric"]) for point in points]
    report = _heading(experiment, strategy) | _frontier(experiment, points, losses)
    return report | {
        "chosen_k": chosen["k"],
        "chosen_metric": chosen["metric"],
        "chosen_kept_units": chosen["kept_units"],
        "chosen_memory_bytes": chosen["memory_bytes"],
        "chosen_exact_bytes": chosen["exact_bytes"],
        "metric": metric.name,
        "higher_is_better": metric.higher_is_better,
        "bar": bar._asdict(),
        "baseline_metric": baseline,
        "full_quant_metric": value_at[0],
        "threshold": threshold,
        "n_units": units,
        "evals_used": len(points),
        "evaluated": points,
    }


def _check_strategy(strategy: str, allowed: tuple[str, ...]) -> None:
    if strategy not in allowed:
        raise OrcaError(f"here the strategy must be one of {', '.join(allowed)}, not {strategy}")


def _check_budget(needed: int, max_measurements: int) -> None:
    """A limit of 0 is no limit."""
    if max_measurements and needed > max_measurements:
        raise OverBudget(f"this search takes {needed} measurements, and --max-measurements is {max_measurements}")


def _heading(experiment: Experiment, strategy: str) -> dict[str, Any]:
    return {
        "model_id": experiment.workload.model,
        "scheme": experiment.scheme.name,
        "strategy": strategy,
        "granularity": experiment.granularity,
        "group_size": experiment.scheme.group_size,
        "include_padding": experiment.workload.include_padding,
        "measurements": experiment.measurements,
        "skipped": experiment.skipped,
    }


def _point(experiment: Experiment, kept: list[str]) -> dict[str, Any]:
    quantized = experiment.all_but(kept)
    return {
        "k": len(kept),
        "kept_units": kept,
        "memory_bytes": memory_bytes(experiment, quantized),
        "exact_bytes": exact_bytes(experiment, quantized),
    }


def _frontier(experiment: Experiment, points: list[dict[str, Any]], losses: list[float]) -> dict[str, Any]:
    trades = [(point["memory_bytes"], loss) for point, loss in zip(points, losses)]
    frontier, knee = pareto(trades)
    return {
        "all_fp_bytes": memory_bytes(experiment, ()),
        "all_quant_bytes": memory_bytes(experiment, experiment.sites),
        "pareto_frontier_ks": [points[position]["k"] for position in frontier],
        "knee_k": points[knee]["k"],
    }

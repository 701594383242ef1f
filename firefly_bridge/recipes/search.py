"""Which units to keep in high precision. Reports have Firefly's keys, and a few more."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from orcasaq.errors import OrcaError, OverBudget

from .diagnosis import dominant_unit
from .files import Exports
from .metrics import Bar, Metric
from .study import Study
from .treatments import Treatment

Treatments = tuple[Treatment, ...]


class Ranking(NamedTuple):
    full_divergence: float
    units: list[dict[str, Any]]

    def top(self, k: int) -> list[str]:
        return [unit["unit"] for unit in self.units[:k]]


def rank(study: Study, strategy: str, treatments: Treatments = ()) -> Ranking:
    isolated = strategy == "isolated"
    choices = [sites if isolated else study.all_but([unit]) for unit, sites in study.units.items()]
    full, *raw = study.divergences([study.sites, *choices], treatments)
    units = [
        {
            "unit": unit,
            "sensitivity": value if isolated else max(0.0, full - value),
            "raw_divergence": value,
            "n_linears": len(sites),
        }
        for (unit, sites), value in zip(study.units.items(), raw)
    ]
    return Ranking(full, sorted(units, key=lambda unit: -unit["sensitivity"]))


def sensitivity(study: Study, strategy: str, keep: int, cap: int = 0) -> dict[str, Any]:
    _admit(strategy, ("isolated", "marginal"), len(study.units) + 1, cap)
    ranking = rank(study, strategy)
    return _about(study, strategy) | {
        "full_quant_divergence": ranking.full_divergence,
        "output_tap": "final_norm",
        "keep_high_precision": ranking.top(keep),
        "units": ranking.units,
        "findings": dominant_unit(ranking.units),
    }


def measurement_count(units: int, strategy: str, ks: Sequence[int]) -> int:
    if strategy == "greedy":
        return 1 + sum(units - done for done in range(max(ks)))
    return units + 1 + len(ks)


def recovery_curve(
    study: Study,
    strategy: str,
    k_values: Sequence[int],
    target: float,
    cap: int,
    treatments: Treatments,
    exports: Exports,
) -> dict[str, Any]:
    ks = sorted({k for k in k_values if 0 < k < len(study.units)})
    if not ks:
        raise OrcaError(
            f"--k-values needs a number from 1 to {len(study.units) - 1}, as there are {len(study.units)} units"
        )
    _admit(strategy, ("isolated", "marginal", "greedy"), measurement_count(len(study.units), strategy, ks), cap)
    exports.check(study, treatments)
    if strategy == "greedy":
        full, order, after = _greedy(study, max(ks), treatments)
        divergences = [after[k - 1] for k in ks]
    else:
        ranking = rank(study, strategy, treatments)
        full, order = ranking.full_divergence, ranking.top(max(ks))
        divergences = study.divergences([study.all_but(order[:k]) for k in ks], treatments)
    curve: list[dict[str, Any]] = [
        _point(study, order[:k])
        | {"output_divergence": value, "recovery": max(0.0, 1 - value / full) if full > 0 else 1.0}
        for k, value in zip(ks, divergences)
    ]
    best = next((point for point in curve if point["recovery"] >= target), curve[-1])
    result = {key: best[key] for key in ("recovery", "memory_bytes", "exact_bytes")} | {
        "divergence": best["output_divergence"]
    }
    exports.write(study, study.all_but(best["kept_units"]), treatments, result)
    return (
        _about(study, strategy)
        | _frontier(study, curve, divergences)
        | {"full_quant_divergence": full, "recovery_target": target, "recommended_k": best["k"], "curve": curve}
    )


def meet_bar(
    study: Study, strategy: str, bar: Bar, metric: Metric, cap: int, treatments: Treatments, exports: Exports
) -> dict[str, Any]:
    """The fewest top-ranked units to keep, by binary search."""
    count = len(study.units)
    _admit(strategy, ("isolated", "marginal"), count + 3 + max(1, math.ceil(math.log2(count))), cap)
    exports.check(study, treatments)
    order = rank(study, strategy, treatments).top(count)
    values: dict[int, float] = {}

    def evaluate(*ks: int) -> None:
        study.measurements += len(ks)
        values.update(zip(ks, metric.values([study.candidate(study.all_but(order[:k]), treatments) for k in ks])))

    def passes(k: int) -> bool:
        return metric.loss(values[k]) <= metric.loss(threshold)

    evaluate(count, 0)
    threshold = bar.threshold(values[count], metric)
    failing, chosen = 0, 0 if passes(0) else count
    while chosen - failing > 1:
        evaluate(middle := (failing + chosen) // 2)
        failing, chosen = (failing, middle) if passes(middle) else (middle, chosen)
    points = {k: _point(study, order[:k]) | {"metric": values[k], "passes": passes(k)} for k in sorted(values)}
    sizes = {key: points[chosen][key] for key in ("memory_bytes", "exact_bytes")}
    exports.write(
        study,
        study.all_but(order[:chosen]),
        treatments,
        {"metric": metric.name, "value": values[chosen], "threshold": threshold} | sizes,
    )
    return (
        _about(study, strategy)
        | _frontier(study, list(points.values()), [metric.loss(values[k]) for k in points])
        | {f"chosen_{key}": points[chosen][key] for key in ("k", "metric", "kept_units", *sizes)}
        | {
            "metric": metric.name,
            "higher_is_better": metric.higher_is_better,
            "bar": bar._asdict(),
            "baseline_metric": values[count],
            "full_quant_metric": values[0],
            "threshold": threshold,
            "n_units": count,
            "evals_used": len(values),
            "evaluated": list(points.values()),
        }
    )


def pareto(points: Sequence[tuple[float, float]]) -> tuple[list[int], int]:
    """Of (bytes, loss) points: those that no other beats, smallest first, and the knee."""
    front = [
        n
        for n, point in enumerate(points)
        if not any(other != point and other[0] <= point[0] and other[1] <= point[1] for other in points)
    ]
    front.sort(key=lambda n: points[n][0])
    (left, top), (right, bottom) = points[front[0]], points[front[-1]]
    if len(front) < 3 or left == right:
        return front, front[-1]
    # Scaled to the unit square, the ends lie on x + y = 1.
    return front, max(
        front, key=lambda n: abs((points[n][0] - left) / (right - left) + (points[n][1] - bottom) / (top - bottom) - 1)
    )


def _greedy(study: Study, rounds: int, treatments: Treatments) -> tuple[float, list[str], list[float]]:
    (full,) = study.divergences([study.sites], treatments)
    kept: list[str] = []
    after = []
    while len(kept) < rounds:
        rest = [unit for unit in study.units if unit not in kept]
        values = study.divergences(
            [study.all_but([*kept, unit]) for unit in rest], treatments, f"Round {len(kept) + 1} of {rounds}"
        )
        after.append(min(values))
        kept.append(rest[values.index(after[-1])])
    return full, kept, after


def _admit(strategy: str, allowed: tuple[str, ...], count: int, cap: int) -> None:
    if strategy not in allowed:
        raise OrcaError(f"here the strategy must be one of {', '.join(allowed)}, not {strategy}")
    if cap and count > cap:
        raise OverBudget(f"this search takes {count} measurements, and --max-measurements is {cap}")


def _about(study: Study, strategy: str) -> dict[str, Any]:
    return {
        "model_id": study.setup.model,
        "scheme": study.scheme.name,
        "strategy": strategy,
        "granularity": study.granularity,
        "group_size": study.scheme.group_size,
        "include_padding": study.setup.include_padding,
        "measurements": study.measurements,
        "skipped": study.skipped,
    }


def _point(study: Study, kept: list[str]) -> dict[str, Any]:
    quantized = study.all_but(kept)
    return {
        "k": len(kept),
        "kept_units": kept,
        "memory_bytes": study.memory_bytes(quantized),
        "exact_bytes": study.exact_bytes(quantized),
    }


def _frontier(study: Study, points: list[dict[str, Any]], losses: list[float]) -> dict[str, Any]:
    front, knee = pareto([(point["memory_bytes"], loss) for point, loss in zip(points, losses)])
    return {
        "all_fp_bytes": study.memory_bytes(()),
        "all_quant_bytes": study.memory_bytes(study.sites),
        "pareto_frontier_ks": [points[n]["k"] for n in front],
        "knee_k": points[knee]["k"],
    }

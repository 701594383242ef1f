"""Applying a recipe, and judging it."""

from typing import Any

from .bar import Bar
from .drift import attribution, measure_drift
from .experiment import Experiment
from .exports import Exports
from .files import Recipe
from .metrics import Metric
from .reference import Reference
from .sizes import exact_bytes, memory_bytes


def judge_recipe(
    experiment: Experiment,
    recipe: Recipe,
    reference: Reference,
    metric: Metric,
    bar: Bar,
    baseline: float | None,
    worst_taps: int,
    exports: Exports,
) -> dict[str, Any]:
    """Whether it meets the bar, what it costs and where it drifts. `baseline` saves measuring the float model."""
    treatments = recipe.treatments()
    quantized = recipe.quantized_sites(experiment)
    exports.check(experiment, treatments)
    reference.check_weights(experiment.runner.layout, recipe.model_id)

    candidate = experiment.candidate(quantized, treatments)
    drifts = measure_drift(experiment, candidate, reference)
    if baseline is None:
        value, baseline = metric.values([candidate, {}])
    else:
        (value,) = metric.values([candidate])
    threshold = bar.threshold(baseline, metric)
    recipe_bytes = memory_bytes(experiment, quantized)
    float_bytes = memory_bytes(experiment, ())

    exports.write(experiment, quantized, treatments, {})
    return {
        "passed": metric.passes(value, threshold),
        "policy": {
            "scheme": recipe.scheme,
            "group_size": recipe.group_size,
            "granularity": recipe.granularity,
            "quantize_fqns": len(recipe.quantize_fqns),
            "kept_fp_fqns": len(recipe.kept_fp_fqns),
            "pre_transforms": [transform.name for transform in recipe.pre_transforms],
        },
        "metric": {
            "name": metric.name,
            "value": value,
            "baseline": baseline,
            "threshold": threshold,
            "higher_is_better": metric.higher_is_better,
        },
        "cost": {
            "bytes": recipe_bytes,
            "all_fp_bytes": float_bytes,
            "compression": float_bytes / recipe_bytes,
            "exact_bytes": exact_bytes(experiment, quantized),
        },
        "attribution": attribution(drifts, worst_taps),
    }

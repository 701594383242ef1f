"""Applying a recipe and judging it, and choosing one from a diagnosis."""

from typing import Any

from orcasaq.errors import OrcaError

from . import diagnosis
from .files import Exports, Recipe
from .metrics import Bar, Metric
from .search import rank
from .study import Study
from .taps import Reference, attribution, drift, mask_of, run_taps
from .treatments import Awq, SmoothQuant, Treatment


def step(
    study: Study,
    recipe: Recipe,
    reference: Reference,
    metric: Metric,
    bar: Bar,
    baseline: float | None,
    worst: int,
    exports: Exports,
) -> dict[str, Any]:
    treatments, quantized = recipe.treatments(), recipe.sites(study)
    exports.check(study, treatments)
    ours = reference.mask is not None
    if ours and not study.runner.layout.source.fingerprint.startswith(reference.manifest.model_fingerprint):
        raise OrcaError(f"the reference was captured from other weights than {recipe.model_id}")
    candidate = study.candidate(quantized, treatments)
    drifts = drift(study.runner, candidate, study.setup.batches(study.runner, padded=True), reference)
    value, *measured = metric.values([candidate, {}] if baseline is None else [candidate])
    baseline = measured[0] if baseline is None else baseline
    threshold, size, full = bar.threshold(baseline, metric), study.memory_bytes(quantized), study.memory_bytes(())
    exports.write(study, quantized, treatments, {})
    return {
        "passed": metric.loss(value) <= metric.loss(threshold),
        "policy": {
            **recipe.model_dump(include={"scheme", "group_size", "granularity"}),
            "quantize_fqns": len(recipe.quantize_fqns),
            "kept_fp_fqns": len(recipe.kept_fp_fqns),
            "pre_transforms": [each.name for each in recipe.pre_transforms],
        },
        "metric": {
            "name": metric.name,
            "value": value,
            "baseline": baseline,
            "threshold": threshold,
            "higher_is_better": metric.higher_is_better,
        },
        "cost": {
            "bytes": size,
            "all_fp_bytes": full,
            "compression": full / size,
            "exact_bytes": study.exact_bytes(quantized),
        },
        "attribution": attribution(drifts, worst),
    }


def diagnose(outliers: list[diagnosis.Finding], study: Study | None, with_sensitivity: bool) -> dict[str, Any]:
    """Adds the signatures that need the model, if there is one, and lists which were looked for."""
    found = {diagnosis.OUTLIERS: outliers}
    if study:
        found[diagnosis.SALIENCE] = diagnosis.salient_channels(diagnosis.saliences(study.runner, study.batches))
        if with_sensitivity:
            found[diagnosis.DOMINANCE] = diagnosis.dominant_unit(rank(study, "isolated").units)
    return {"measured": list(found), "findings": [finding for findings in found.values() for finding in findings]}


def auto(study: Study, metric: Metric, with_sensitivity: bool, exports: Exports) -> dict[str, Any]:
    """Route each finding to its treatment, and keep the result only if it beats plain quantization."""
    exports.check(study, ())
    padded, scheme = study.setup.batches(study.runner, padded=True), study.scheme
    report = diagnose(
        diagnosis.activation_outliers(run_taps(study.runner, {}, padded), mask_of(padded)), study, with_sensitivity
    )
    signatures = {finding["signature"] for finding in report["findings"]}
    kept = [finding["location"] for finding in report["findings"] if finding["signature"] == diagnosis.DOMINANCE]
    treatments: tuple[Treatment, ...] = ()
    if scheme.name == "w8a8" and diagnosis.OUTLIERS in signatures:
        treatments = (SmoothQuant(),)
    if scheme.name == "int4wo" and diagnosis.SALIENCE in signatures:
        treatments = (Awq(group_size=scheme.group_size),)
    routing = [f"keep {unit} in high precision" for unit in kept] + [f"apply {each.name}" for each in treatments]
    routed = [study.candidate(study.all_but(kept), treatments)] if routing else []
    full, plain, *rest = metric.values([{}, study.candidate(study.sites), *routed])
    treated = rest[0] if rest else plain
    accepted = treated < plain
    chosen = (study.all_but(kept), treatments) if accepted else (study.sites, ())
    exports.write(study, *chosen, {"routing": routing if accepted else []})
    return report | {
        "model": study.setup.model,
        "scheme": scheme.name,
        "skipped": study.skipped,
        "routing": routing,
        "perplexity": {"fp": full, "plain": plain, "routed": treated},
        "recovery": (plain - treated) / (plain - full) if plain > full else 0.0,
        "accepted": accepted,
        "chosen": "routed" if accepted else "plain",
        "exact_bytes": study.exact_bytes(chosen[0]),
    }

"""Choosing a recipe from a diagnosis."""

from typing import Any, NamedTuple

from ..schemes import Scheme
from .diagnosis import DOMINANCE, OUTLIERS, SALIENCE, Finding, activation_outliers, diagnose
from .experiment import Experiment
from .exports import Exports
from .metrics import Metric
from .sizes import exact_bytes
from .taps import mask_of, run_taps
from .treatments import Awq, SmoothQuant, Treatments


class Remedy(NamedTuple):
    """What to do besides quantizing everything. The empty remedy is plain quantization."""

    kept: tuple[str, ...] = ()
    treatments: Treatments = ()

    def in_words(self) -> list[str]:
        steps = [f"keep {unit} in high precision" for unit in self.kept]
        steps += [f"apply {treatment.name}" for treatment in self.treatments]
        return steps


def choose_recipe(
    experiment: Experiment, perplexity: Metric, with_sensitivity: bool, exports: Exports
) -> dict[str, Any]:
    """Route each finding to its treatment, and keep the result only if it beats plain quantization."""
    exports.check(experiment, ())
    batches = experiment.workload.padded_batches(experiment.runner)
    outliers = activation_outliers(run_taps(experiment.runner, {}, batches), mask_of(batches))
    diagnosis = diagnose(outliers, experiment, with_sensitivity)
    remedy = _remedy_for(diagnosis["findings"], experiment.scheme)

    plain_candidate = experiment.candidate(experiment.sites)
    if remedy == Remedy():
        in_float, plain = perplexity.values([{}, plain_candidate])
        routed = plain
    else:
        routed_candidate = experiment.candidate(experiment.all_but(remedy.kept), remedy.treatments)
        in_float, plain, routed = perplexity.values([{}, plain_candidate, routed_candidate])

    accepted = routed < plain
    chosen = remedy if accepted else Remedy()
    quantized = experiment.all_but(chosen.kept) if accepted else experiment.sites
    exports.write(experiment, quantized, chosen.treatments, {"routing": chosen.in_words()})
    return {
        "measured": diagnosis["measured"],
        "findings": diagnosis["findings"],
        "model": experiment.workload.model,
        "scheme": experiment.scheme.name,
        "skipped": experiment.skipped,
        "routing": remedy.in_words(),
        "perplexity": {"fp": in_float, "plain": plain, "routed": routed},
        "recovery": (plain - routed) / (plain - in_float) if plain > in_float else 0.0,
        "accepted": accepted,
        "chosen": "routed" if accepted else "plain",
        "exact_bytes": exact_bytes(experiment, quantized),
    }


def _remedy_for(findings: list[Finding], scheme: Scheme) -> Remedy:
    """As in Firefly, each treatment is for one scheme only."""
    signatures = {finding["signature"] for finding in findings}
    kept = tuple(finding["location"] for finding in findings if finding["signature"] == DOMINANCE)
    if scheme.name == "w8a8" and OUTLIERS in signatures:
        return Remedy(kept, (SmoothQuant(),))
    if scheme.name == "int4wo" and SALIENCE in signatures:
        return Remedy(kept, (Awq(group_size=scheme.group_size),))
    return Remedy(kept)

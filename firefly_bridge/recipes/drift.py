"""Where a quantized model leaves a reference."""

from typing import Any, TypedDict

from orcasaq.errors import OrcaError

from ..running.variants import Candidate
from .experiment import Experiment
from .reference import Reference
from .taps import mask_of, run_taps

NOISE = 1e-5  # A tap that changes by no more than this hasn't drifted.


class Drift(TypedDict):
    tap: str
    rel_mean: float  # The mean absolute change, over the reference's mean absolute value.
    max_abs_diff: float


def measure_drift(experiment: Experiment, candidate: Candidate, reference: Reference) -> list[Drift]:
    """How far each tap is from the reference, in forward order."""
    batches = experiment.workload.padded_batches(experiment.runner)
    reference.check_inputs(batches)
    taps = run_taps(experiment.runner, candidate, batches)
    mask = mask_of(batches)
    drifts = []
    for name, wanted in reference.taps.items():
        if name not in taps or taps[name].shape != wanted.shape:
            raise OrcaError(f"the reference's {name} {list(wanted.shape)} doesn't fit this model and these inputs")
        wanted_rows = wanted[mask].float()
        change = (taps[name][mask].float() - wanted_rows).abs()
        magnitude = wanted_rows.abs().mean().item() or 1
        drifts.append(Drift(tap=name, rel_mean=change.mean().item() / magnitude, max_abs_diff=change.max().item()))
    return drifts


def attribution(drifts: list[Drift], worst: int) -> dict[str, Any]:
    """The tap where drift starts, and the `worst` few."""
    drifted = [drift["tap"] for drift in drifts if drift["max_abs_diff"] > NOISE]
    worst_first = sorted(drifts, key=lambda drift: -drift["rel_mean"])
    return {
        "first_divergent_tap": drifted[0] if drifted else None,
        "worst_taps": worst_first[:worst],
    }

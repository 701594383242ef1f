"""Three signatures of quantization trouble, each with its evidence and treatment. Thresholds are Firefly's."""

from collections.abc import Sequence
from statistics import median
from typing import NotRequired, TypedDict

import torch

from orcasaq.errors import OrcaError

from ..running.runner import Runner
from ..running.sites import Site
from ..running.units import layer_matrices
from ..texts import Batch
from .experiment import Experiment
from .ranking import RankedUnit, rank
from .reference import Reference
from .taps import Taps, mask_of
from .treatments import reached_matrices

OUTLIERS = "activation_outliers"
DOMINANCE = "single_unit_dominance"
SALIENCE = "salient_weight_channels"

OUTLIER_CONCENTRATION = 8.0
OUTLIER_ERROR = 0.10
DOMINANCE_RATIO = 5.0
SALIENCE_CONCENTRATION = 50.0
MOST_SALIENT_FINDINGS = 5
_TINY = 1e-12  # The least that anything is divided by.


class Finding(TypedDict):
    """A signature, seen at one tap, unit or matrix."""

    signature: str
    location: str
    recommend: str
    evidence: dict[str, float]
    explanation: str


class Diagnosis(TypedDict):
    measured: list[str]  # The signatures that were looked for.
    findings: list[Finding]


class Salience(TypedDict):
    fqn: str
    salience_concentration: float
    n_channels: int
    experts_reached: NotRequired[int]
    experts: NotRequired[int]


def diagnose(outliers: list[Finding], experiment: Experiment | None, with_sensitivity: bool) -> Diagnosis:
    """Adds the signatures that need the model, if there is one."""
    diagnosis = Diagnosis(measured=[OUTLIERS], findings=list(outliers))
    if experiment is None:
        return diagnosis
    diagnosis["measured"].append(SALIENCE)
    diagnosis["findings"] += salient_channels(saliences(experiment.runner, experiment.batches))
    if with_sensitivity:
        diagnosis["measured"].append(DOMINANCE)
        diagnosis["findings"] += dominant_unit(rank(experiment, "isolated").units)
    return diagnosis


def padding_mask(reference: Reference, experiment: Experiment | None) -> torch.Tensor | None:
    """Which positions of the reference's taps count. For one of Firefly's, only an experiment's inputs can say."""
    mask = reference.mask
    if mask is None and experiment:
        mask = mask_of(experiment.workload.padded_batches(experiment.runner))
    if mask is not None and any(values.shape[:2] != mask.shape for values in reference.taps.values()):
        raise OrcaError("the reference was captured on other inputs")
    return mask


def activation_outliers(
    taps: Taps, mask: torch.Tensor | None, bits: int = 8, threshold: float = OUTLIER_CONCENTRATION
) -> list[Finding]:
    """Taps with a channel so loud that one scale for all can't serve the rest. The worst come first."""
    findings = []
    for name, values in taps.items():
        counted = values if mask is None else values[mask]
        rows = counted.float().flatten(0, -2)  # [tokens, channels]
        peaks = rows.abs().amax(0)
        median_peak = peaks.sort().values[len(peaks) // 2]  # The upper median, as Firefly takes it.
        concentration = (peaks.max() / median_peak.clamp(min=_TINY)).item()
        per_tensor_error = _rounding_error(rows, peaks.max(), bits)
        per_channel_error = _rounding_error(rows, peaks, bits)
        if concentration >= threshold and per_tensor_error >= OUTLIER_ERROR:
            finding = Finding(
                signature=OUTLIERS,
                location=name,
                recommend="smoothquant",
                evidence={
                    "channel_concentration": concentration,
                    "per_tensor_rel_err": per_tensor_error,
                    "per_channel_rel_err": per_channel_error,
                    "mitigation_gain": per_tensor_error / max(per_channel_error, _TINY),
                    "bits": bits,
                },
                explanation=(
                    f"Its largest channel is {concentration:.0f}x the median. Rounding to {bits} bits "
                    f"loses {per_tensor_error:.1%} with one scale, and {per_channel_error:.1%} with one a channel."
                ),
            )
            findings.append(finding)
    return sorted(findings, key=lambda finding: -finding["evidence"]["per_tensor_rel_err"])


def dominant_unit(ranked: list[RankedUnit]) -> list[Finding]:
    """The top unit, if it is far more sensitive than most."""
    top = ranked[0]["sensitivity"]
    typical = median(unit["sensitivity"] for unit in ranked)
    if not 0 < typical * DOMINANCE_RATIO <= top:
        return []
    ratio = top / typical
    finding = Finding(
        signature=DOMINANCE,
        location=ranked[0]["unit"],
        recommend="keep in high precision",
        evidence={"top_sensitivity": top, "median_sensitivity": typical, "ratio": ratio},
        explanation=f"It is {ratio:.1f}x as sensitive as the median unit.",
    )
    return [finding]


def saliences(runner: Runner, batches: Sequence[Batch]) -> list[Salience]:
    """For each matrix that a token reached, the most concentrated first."""
    concentrations: dict[Site, list[float]] = {site: [] for site in layer_matrices(runner)}
    for site, _, weight, inputs in reached_matrices(runner, list(concentrations), batches):
        by_channel = inputs.abs().float().mean(0) * weight.abs().amax(0)
        concentrations[site].append((by_channel.max() / by_channel.quantile(0.5).clamp(min=_TINY)).item())
    found = [_salience(site, its) for site, its in concentrations.items() if its]
    return sorted(found, key=lambda salience: -salience["salience_concentration"])


def salient_channels(ranked: list[Salience]) -> list[Finding]:
    findings = []
    for salience in ranked[:MOST_SALIENT_FINDINGS]:
        concentration = salience["salience_concentration"]
        if concentration >= SALIENCE_CONCENTRATION:
            finding = Finding(
                signature=SALIENCE,
                location=salience["fqn"],
                recommend="awq",
                evidence={"salience_concentration": concentration, "n_channels": salience["n_channels"]},
                explanation=f"One input channel is {concentration:.0f}x as salient as the median.",
            )
            findings.append(finding)
    return findings


def _salience(site: Site, concentrations: list[float]) -> Salience:
    """Mean input times largest weight for each channel, as largest over median. Experts report their median."""
    channels = site.tensor.shape[-1]
    salience = Salience(fqn=site.name, salience_concentration=median(concentrations), n_channels=channels)
    if site.tensor.role == "routed":
        salience["experts_reached"] = len(concentrations)
        salience["experts"] = site.matrices
    return salience


def _rounding_error(rows: torch.Tensor, peak: torch.Tensor, bits: int) -> float:
    """The relative error of symmetric rounding, taken in each channel and then averaged."""
    largest_code = 2 ** (bits - 1) - 1
    step = peak.clamp(min=_TINY) / largest_code
    rounded = (rows / step).round() * step
    errors = (rounded - rows).abs().sum(0)  # [channels]
    magnitudes = rows.abs().sum(0).clamp(min=_TINY)
    return (errors / magnitudes).mean().item()

"""Three signatures of quantization trouble, each with its evidence and treatment. Thresholds are Firefly's."""

from collections.abc import Sequence
from statistics import median
from typing import Any

import torch

from ..running.runner import Runner
from ..texts import Batch
from .study import matrix_sites
from .taps import Taps
from .treatments import counted_rows

OUTLIERS, DOMINANCE, SALIENCE = "activation_outliers", "single_unit_dominance", "salient_weight_channels"
OUTLIER_CONCENTRATION = 8.0
OUTLIER_ERROR = 0.10
DOMINANCE_RATIO = 5.0
SALIENCE_CONCENTRATION = 50.0
Finding = dict[str, Any]


def activation_outliers(
    taps: Taps, mask: torch.Tensor | None, bits: int = 8, threshold: float = OUTLIER_CONCENTRATION
) -> list[Finding]:
    findings = []
    for name, values in taps.items():
        rows = (values if mask is None else values[mask]).float().flatten(0, -2)
        peaks = rows.abs().amax(0)
        concentration = (peaks.max() / peaks.sort().values[len(peaks) // 2].clamp(min=1e-12)).item()
        together, apart = (_rounding_error(rows, peak, bits) for peak in (peaks.max(), peaks))
        if concentration >= threshold and together >= OUTLIER_ERROR:
            evidence = {
                "channel_concentration": concentration,
                "per_tensor_rel_err": together,
                "per_channel_rel_err": apart,
                "mitigation_gain": together / max(apart, 1e-12),
                "bits": bits,
            }
            explanation = (
                f"Its largest channel is {concentration:.0f}x the median. Rounding to {bits} bits "
                f"loses {together:.1%} with one scale, and {apart:.1%} with one a channel."
            )
            findings.append(_finding(OUTLIERS, name, "smoothquant", evidence, explanation))
    return sorted(findings, key=lambda finding: -finding["evidence"]["per_tensor_rel_err"])


def dominant_unit(ranked: list[dict[str, Any]]) -> list[Finding]:
    top, typical = ranked[0]["sensitivity"], median(unit["sensitivity"] for unit in ranked)
    if not 0 < typical * DOMINANCE_RATIO <= top:
        return []
    evidence = {"top_sensitivity": top, "median_sensitivity": typical, "ratio": top / typical}
    return [
        _finding(
            DOMINANCE,
            ranked[0]["unit"],
            "keep in high precision",
            evidence,
            f"It is {top / typical:.1f}x as sensitive as the median unit.",
        )
    ]


def saliences(runner: Runner, batches: Sequence[Batch]) -> list[dict[str, Any]]:
    """Mean input times largest weight for each channel, as largest over median. Experts report their median."""
    rows, wanted = [], set(matrix_sites(runner))
    for sites, seen in runner.activations(batches, wanted.__contains__):
        for site in sites:
            reached = [
                (module, inputs) for module in site.linears if (inputs := counted_rows(seen[module])) is not None
            ]
            channels = [inputs.abs().float().mean(0) * module.weight.abs().amax(0) for module, inputs in reached]
            if ratios := [(values.max() / values.quantile(0.5).clamp(min=1e-12)).item() for values in channels]:
                experts = (
                    {"experts_reached": len(reached), "experts": len(site.linears)}
                    if site.tensor.role == "routed"
                    else {}
                )
                rows.append(
                    {"fqn": site.name, "salience_concentration": median(ratios), "n_channels": len(channels[0])}
                    | experts
                )
    return sorted(rows, key=lambda row: -row["salience_concentration"])


def salient_channels(ranked: list[dict[str, Any]]) -> list[Finding]:
    return [
        _finding(
            SALIENCE,
            row["fqn"],
            "awq",
            {"salience_concentration": ratio, "n_channels": row["n_channels"]},
            f"One input channel is {ratio:.0f}x as salient as the median.",
        )
        for row in ranked[:5]
        if (ratio := row["salience_concentration"]) >= SALIENCE_CONCENTRATION
    ]


def _rounding_error(rows: torch.Tensor, peak: torch.Tensor, bits: int) -> float:
    step = peak.clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return (((rows / step).round() * step - rows).abs().sum(0) / rows.abs().sum(0).clamp(min=1e-12)).mean().item()


def _finding(signature: str, location: str, treatment: str, evidence: dict[str, float], explanation: str) -> Finding:
    return {
        "signature": signature,
        "location": location,
        "recommend": treatment,
        "evidence": evidence,
        "explanation": explanation,
    }

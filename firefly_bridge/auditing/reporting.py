"""From an audit's findings to its report and its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orcasaq.documents import write_atomically
from orcasaq.planning.plan import Build

from .fitting import Contender, Fit
from .ledger import Score
from .page import render_page
from .probes import Probe
from .report import PolicyRow, Report, RoleRow, Skipped, UnitRow, write_report
from .request import Subject
from .roles import Payoff
from .units import Unit
from .verdicts import judge_claims


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Everything that an audit measured."""

    warnings: list[str]
    source_perplexity: float
    units: dict[Unit, Score]
    payoffs: dict[str, Payoff]
    fit: Fit | None  # None for a torchao scheme.
    skipped: dict[str, str]  # Reasons, by module.


def make_report(subject: Subject, probe: Probe, findings: Findings) -> Report:
    fit = findings.fit
    roles = [_role_row(role, payoff) for role, payoff in findings.payoffs.items()]
    roles.sort(key=lambda row: row.kl_saved_per_gb, reverse=True)
    return Report(
        warnings=findings.warnings,
        source=subject.prior.layout.source.store.name,
        source_perplexity=findings.source_perplexity,
        bits=subject.prior.bits,
        rounding=probe.rounding.value,
        scheme=subject.scheme.name if subject.scheme else None,
        dtype=subject.runner.dtype_name,
        prior=subject.prior.policy.name,
        measured_at=probe.name,
        calibration=subject.calibration.record(),
        held_out=subject.held_out.record(),
        verdicts=judge_claims(findings.payoffs),
        roles=roles,
        units=[_unit_row(unit, score) for unit, score in findings.units.items()],
        skipped=[Skipped(module=module, reason=reason) for module, reason in findings.skipped.items()],
        chosen="fitted" if fit and fit.wins else "prior",
        conclusion=_conclusion(fit),
        frontier=[_policy_row(contender) for contender in fit.frontier] if fit else [],
    )


def write_results(folder: Path, report: Report, chosen: Build) -> None:
    policy = chosen.policy.model_copy(update={"base_bits": chosen.bits})  # So that `convert` needs no --bits.
    write_atomically(folder / "policy.yaml", policy.to_yaml().encode())
    write_report(folder, report)
    write_atomically(folder / "report.html", render_page(report).encode())


def _conclusion(fit: Fit | None) -> str:
    if fit is None:
        return "MLX can't hold a torchao scheme, so no policy was fitted and policy.yaml is the prior."
    figures = f"KL {fit.fitted.score.kl.value:.4f} against the prior's {fit.prior.score.kl.value:.4f} on unseen text"
    if fit.wins:
        return f"The fitted policy wins: {figures}."
    return f"The fit did not clearly win ({figures}), so policy.yaml keeps the prior."


def _role_row(role: str, payoff: Payoff) -> RoleRow:
    return RoleRow(
        role=role,
        bytes_spent=payoff.bytes_spent,
        kl_saved_per_gb=payoff.kl_saved_per_gb.value,
        kl_saved_per_gb_interval=payoff.kl_saved_per_gb.interval,
        **_figures(payoff.narrow),
    )


def _unit_row(unit: Unit, score: Score) -> UnitRow:
    return UnitRow(role=unit.role, layers=list(unit.layers), **_figures(score))


def _policy_row(contender: Contender) -> PolicyRow:
    return PolicyRow(
        policy=contender.kind,
        bits=contender.build.bits,
        rounding=contender.build.rounding.value,
        tensor_bytes=contender.build.tensor_bytes,
        **_figures(contender.score),
    )


def _figures(score: Score) -> dict[str, Any]:
    return {"kl": score.kl.value, "kl_interval": score.kl.interval, "divergence": score.divergence}

"""From an audit's findings to its report and its files."""

import re
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from orcasaq.artifact.naming import BUILD_NAME
from orcasaq.documents import write_atomically
from orcasaq.planning.plan import Build

from .fitting import Contender, Fit
from .ledger import Score
from .page import render_page
from .probes import Probe
from .report import REPORT, BuildRow, PolicyRow, Report, RoleRow, Skipped, UnitRow, write_report
from .request import Subject
from .roles import Payoff
from .units import Unit
from .verdicts import judge_claims

PAGE = "report.html"
WRITTEN = re.compile(rf"{re.escape(REPORT)}|{re.escape(PAGE)}|policy(-({BUILD_NAME.pattern}))?\.yaml")


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Everything that an audit measured."""

    warnings: list[str]
    source_perplexity: float
    units: dict[Unit, Score]
    payoffs: dict[str, Payoff]
    fits: list[Fit]  # One for each width, size or Mac, and none for a torchao scheme.
    skipped: dict[str, str]  # Reasons, by module.


def make_report(subject: Subject, probe: Probe, findings: Findings) -> Report:
    builds = _build_rows(subject, findings.fits)
    roles = [_role_row(role, payoff) for role, payoff in findings.payoffs.items()]
    roles.sort(key=lambda row: row.kl_saved_per_gb, reverse=True)
    return Report(
        warnings=findings.warnings,
        source=subject.plan.layout.source.store.name,
        source_perplexity=findings.source_perplexity,
        bits=subject.reach.bits,
        rounding=probe.rounding.value,
        scheme=subject.scheme.name if subject.scheme else None,
        dtype=subject.runner.dtype_name,
        prior=subject.plan.policy.name,
        measured_at=probe.name,
        calibration=subject.calibration.record(),
        held_out=subject.held_out.record(),
        verdicts=judge_claims(findings.payoffs),
        roles=roles,
        units=[_unit_row(unit, score) for unit, score in findings.units.items()],
        skipped=[Skipped(module=module, reason=reason) for module, reason in findings.skipped.items()],
        builds=builds,
        chosen=builds[0].chosen,
        conclusion=builds[0].conclusion,
        frontier=[_policy_row(fit, contender) for fit in findings.fits for contender in fit],
    )


def write_results(folder: Path, report: Report, chosen: list[Build]) -> None:
    for row, build in zip(report.builds, chosen, strict=True):
        policy = build.policy.model_copy(update={"base_bits": build.bits})  # So that `convert` needs no --bits.
        write_atomically(folder / row.file, policy.to_yaml().encode())
    write_report(folder, report)
    write_atomically(folder / PAGE, render_page(report).encode())


def _build_rows(subject: Subject, fits: list[Fit]) -> list[BuildRow]:
    rows = []
    for prior, fit in zip_longest(subject.plan.builds, fits):
        file = "policy.yaml" if len(subject.plan.builds) == 1 else f"policy-{prior.name}.yaml"
        chosen: Literal["prior", "fitted"] = "fitted" if fit and fit.wins else "prior"
        rows.append(BuildRow(name=prior.name, file=file, chosen=chosen, conclusion=_conclusion(fit, file)))
    return rows


def _conclusion(fit: Fit | None, file: str) -> str:
    if fit is None:
        return f"MLX can't hold a torchao scheme, so no policy was fitted and {file} is the prior."
    figures = f"KL {fit.fitted.score.kl.value:.4f} against the prior's {fit.prior.score.kl.value:.4f} on unseen text"
    if fit.wins:
        return f"The fitted policy wins: {figures}. It is {file}."
    return f"The fit did not clearly win ({figures}), so {file} keeps the prior."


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


def _policy_row(fit: Fit, contender: Contender) -> PolicyRow:
    return PolicyRow(
        build=fit.prior.build.name,
        policy=contender.kind,
        bits=contender.build.bits,
        rounding=contender.build.rounding.value,
        tensor_bytes=contender.build.tensor_bytes,
        **_figures(contender.score),
    )


def _figures(score: Score) -> dict[str, Any]:
    return {"kl": score.kl.value, "kl_interval": score.kl.interval, "divergence": score.divergence}

"""An audit from start to end, in two reads of the source: units and roles, and then whole policies."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from orcasaq.documents import digest, prepare_folder
from orcasaq.progress import tell

from ..evaluation import warn_of_chance
from ..running.variants import planned_candidate
from .fitting import POLICIES_FOR_EACH_BUILD, Fit, fits_of, plan_contenders
from .ledger import Ledger, Score, Stage
from .probes import Probe, make_probe
from .report import Report
from .reporting import Findings, make_report, write_results
from .request import AuditRequest, Subject, open_subject
from .roles import payoffs_of, role_candidates, sites_by_role
from .units import Unit, measurable_sites, units_within

_SOURCE = "the source"


def run_audit(request: AuditRequest, folder: Path, progress: bool) -> Report:
    subject = open_subject(request)
    sites, skipped = measurable_sites(subject)
    probe = make_probe(subject, sites)
    roles = sites_by_role(sites)
    each_role_alone = role_candidates(roles, probe)
    policy_count = 0 if subject.scheme else POLICIES_FOR_EACH_BUILD * len(subject.plan.builds)
    held_out_count = len(each_role_alone) + policy_count
    units = units_within(subject, sites, request.max_measurements, held_out_count)

    prepare_folder(folder, subject.plan.layout.source.store.folder)
    ledger = Ledger(folder, _settings(request, subject), subject.runner, progress)
    if progress:
        tell(_cost(subject, len(units), held_out_count))
    unit_scores, role_scores = ledger.scores(
        "Units and roles",
        Stage("Units", {unit: probe.narrow_at(unit.sites) for unit in units}, subject.calibration.batches),
        Stage("Held out", {_SOURCE: {}, **each_role_alone}, subject.held_out.batches),
    )
    source_perplexity = role_scores[_SOURCE].perplexity
    warnings = warn_of_chance(source_perplexity, subject.runner, progress)

    findings = Findings(
        warnings=warnings,
        source_perplexity=source_perplexity,
        units=unit_scores,
        payoffs=payoffs_of(roles, probe, role_scores),
        fits=[] if subject.scheme else _fit_and_compare(subject, probe, unit_scores, ledger),
        skipped=skipped,
    )
    report = make_report(subject, probe, findings)
    chosen = [fit.fitted.build if fit.wins else fit.prior.build for fit in findings.fits]
    write_results(folder, report, chosen or list(subject.plan.builds))
    return report


def _fit_and_compare(subject: Subject, probe: Probe, unit_scores: dict[Unit, Score], ledger: Ledger) -> list[Fit]:
    builds = plan_contenders(subject, probe, unit_scores)
    candidates = {key: planned_candidate(build, subject.runner.sites) for key, build in builds.items()}
    (scores,) = ledger.scores("Policies", Stage("Held out", candidates, subject.held_out.batches))
    return fits_of(builds, scores)


def _settings(request: AuditRequest, subject: Subject) -> dict[str, Any]:
    """Everything but the source and the weights that decides a measurement. Causes come before what follows."""
    batches = subject.calibration.batches + subject.held_out.batches
    return {
        "OrcaSAQ version": version("orcasaq"),
        "rounding": subject.rounding.value,
        "scheme": request.scheme,
        "family": subject.plan.layout.family.model_dump(mode="json"),
        "dtype": subject.runner.dtype_name,
        "text": [subject.calibration.corpus.sha256, subject.held_out.corpus.sha256],
        "token limit": request.max_tokens,
        "window": request.window,
        "tokenizer": digest([batch.ids.tolist() for batch in batches]),
    }


def _cost(subject: Subject, unit_count: int, held_out_count: int) -> str:
    runner = subject.runner
    unit_tokens = subject.calibration.tokens
    held_out_tokens = subject.held_out.tokens
    # A unit shares the source's work up to its own layer, which is half of the model on average.
    work = unit_count * unit_tokens // 2 + held_out_count * held_out_tokens
    return (
        f"Cost: up to {unit_count + held_out_count} measurements in {runner.dtype_name} on {runner.device} "
        f"({unit_count} units on {unit_tokens:,} tokens, the rest on {held_out_tokens:,}), "
        f"about as much as running the model over {work:,} tokens, in two reads of the source."
    )

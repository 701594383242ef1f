"""An audit from start to end: the source alone, each unit, each role, and then whole policies."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from orcasaq.documents import digest, prepare_folder
from orcasaq.progress import tell
from orcasaq.verifying.identity import SourceIdentity

from ..evaluation import warn_of_chance
from .fitting import MOST_POLICIES, fit_policy
from .ledger import Ledger
from .probes import make_probe
from .report import Report
from .reporting import Findings, make_report, write_results
from .request import Request, Subject, open_subject
from .roles import measure_roles, sites_by_role
from .units import measurable_sites, units_within


def run_audit(request: Request, folder: Path, progress: bool) -> Report:
    subject = open_subject(request)
    layout = subject.prior.layout
    sites, skipped = measurable_sites(subject)
    probe = make_probe(subject, sites)
    roles = sites_by_role(sites)
    held_out_count = len(roles) if subject.scheme else 2 * len(roles) + MOST_POLICIES
    units = units_within(sites, len(subject.runner.layers), request.max_measurements, held_out_count)

    prepare_folder(folder, layout.source.store.folder)
    ledger = Ledger(folder, _settings(request, subject), SourceIdentity(layout, progress), subject.runner, progress)
    source_perplexity = ledger.source_perplexity(subject.held_out.batches)
    warnings = warn_of_chance(source_perplexity, subject.runner, progress)
    if progress:
        tell(_cost(subject, len(units), held_out_count))

    each_unit_alone = {unit: probe.narrow_at(unit.sites) for unit in units}
    unit_scores = ledger.scores("Units", each_unit_alone, subject.calibration.batches)
    payoffs = measure_roles(roles, probe, ledger, subject.held_out.batches)
    fit = None if subject.scheme else fit_policy(subject, unit_scores, ledger)

    findings = Findings(
        warnings=warnings,
        source_perplexity=source_perplexity,
        units=unit_scores,
        payoffs=payoffs,
        fit=fit,
        skipped=skipped,
    )
    report = make_report(subject, probe, findings)
    chosen = fit.fitted.build if fit and fit.wins else subject.prior
    write_results(folder, report, chosen)
    return report


def _settings(request: Request, subject: Subject) -> dict[str, Any]:
    """Everything but the source that decides a measurement. Causes come before what follows from them."""
    batches = subject.calibration.batches + subject.held_out.batches
    return {
        "OrcaSAQ version": version("orcasaq"),
        "policy": subject.prior.policy.document(),
        "base width": subject.prior.bits,
        "rounding": request.rounding,
        "scheme": request.scheme,
        "family": subject.prior.layout.family.model_dump(mode="json"),
        "dtype": subject.runner.dtype_name,
        "text": [subject.calibration.corpus.sha256, subject.held_out.corpus.sha256],
        "token limit": request.max_tokens,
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
        f"about as much as running the model over {work:,} tokens."
    )

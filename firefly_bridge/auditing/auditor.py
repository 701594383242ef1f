"""An audit from start to end, in two reads of the source: units and roles, and then whole policies."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from orcasaq.documents import digest, prepare_folder
from orcasaq.planning.plan import Build, Plan
from orcasaq.progress import tell

from ..evaluation import reasons_for_doubt
from ..running.cost import describe_work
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
    audit = Audit(request)
    report, _ = audit.run(folder, progress, announcement=audit.cost() if progress else None)
    return report


class Audit:
    """Making one refuses bad input and settles what is to be measured. No weights are run, and nothing is written."""

    def __init__(self, request: AuditRequest, plan: Plan | None = None) -> None:
        subject = open_subject(request, plan)
        sites, self._skipped = measurable_sites(subject)
        self.subject = subject
        self._settings = _settings(request, subject)
        self._probe = make_probe(subject, sites)
        self._roles = sites_by_role(sites)
        self._each_role_alone = role_candidates(self._roles, self._probe)
        policy_count = 0 if subject.scheme else POLICIES_FOR_EACH_BUILD * len(subject.plan.builds)
        self._held_out_count = len(self._each_role_alone) + policy_count
        self._units = units_within(subject, sites, request.max_measurements, self._held_out_count)

    @property
    def measurements(self) -> int:
        return len(self._units) + self._held_out_count

    @property
    def work_in_tokens(self) -> int:
        """A unit shares the source's work up to its own layer, which is half of the model on average."""
        for_units = len(self._units) * self.subject.calibration.tokens // 2
        return for_units + self._held_out_count * self.subject.held_out.tokens

    def cost(self) -> str:
        subject = self.subject
        return (
            f"Cost: up to {self.measurements} measurements ({len(self._units)} units on {subject.calibration.tokens:,} "
            f"tokens, the rest on {subject.held_out.tokens:,}), in two reads of the source. "
            f"{describe_work(subject.runner, self.work_in_tokens)}"
        )

    def run(self, folder: Path, progress: bool, announcement: str | None = None) -> tuple[Report, list[Build]]:
        """The report, and the build that it chose for each one asked for."""
        subject = self.subject
        probe = self._probe
        prepare_folder(folder, subject.plan.layout.source.store.folder)
        ledger = Ledger(folder, self._settings, subject.runner, progress)
        if announcement:
            tell(announcement)
        unit_scores, role_scores = ledger.scores(
            "Units and roles",
            Stage("Units", {unit: probe.narrow_at(unit.sites) for unit in self._units}, subject.calibration.batches),
            Stage("Held out", {_SOURCE: {}, **self._each_role_alone}, subject.held_out.batches),
        )
        source_perplexity = role_scores[_SOURCE].perplexity
        findings = Findings(
            warnings=reasons_for_doubt(source_perplexity, subject.runner, progress),
            source_perplexity=source_perplexity,
            units=unit_scores,
            payoffs=payoffs_of(self._roles, probe, role_scores),
            fits=[] if subject.scheme else _fit_and_compare(subject, probe, unit_scores, ledger),
            skipped=self._skipped,
        )
        report = make_report(subject, probe, findings)
        chosen = [fit.fitted.build if fit.wins else fit.prior.build for fit in findings.fits]
        chosen = chosen or list(subject.plan.builds)
        write_results(folder, report, chosen)
        return report, chosen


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
        "rounding": subject.asked.rounding.value,
        "scheme": request.scheme,
        "family": subject.plan.layout.family.model_dump(mode="json"),
        "dtype": subject.runner.dtype_name,
        "text": [subject.calibration.corpus.sha256, subject.held_out.corpus.sha256],
        "token limit": request.max_tokens,
        "window": request.window,
        "tokenizer": digest([batch.ids.tolist() for batch in batches]),
    }

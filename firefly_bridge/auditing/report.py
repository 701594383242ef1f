"""report.json: what an audit found. docs/audit.md explains each figure."""

from pathlib import Path
from typing import Any, Literal

from orcasaq.artifact.evaluation import Interval, TextRecord
from orcasaq.artifact.manifest import refuse_newer_format
from orcasaq.documents import Record, json_bytes, parse_json, validate, write_atomically

REPORT = "report.json"
FORMAT = 2  # In format 1, no interval was ever null.

Outcome = Literal["supported", "contradicted", "inconclusive"]
PolicyKind = Literal["uniform", "prior", "fitted"]


class Verdict(Record):
    """On the claim that the role `higher` deserves bits before the role `lower`."""

    claim: str
    higher: str
    lower: str
    verdict: Outcome
    reason: str


class MeasuredVerdict(Verdict):
    """The same, for a model that has both roles. The difference is in KL saved per GB."""

    difference: float
    interval: Interval


class Figures(Record):
    """How far something is from the source."""

    kl: float
    kl_interval: Interval
    divergence: float


class RoleRow(Figures):
    """One role quantized alone, on the held-out text, and what a step wider buys."""

    role: str
    bytes_spent: int
    kl_saved_per_gb: float
    kl_saved_per_gb_interval: Interval


class UnitRow(Figures):
    """One unit quantized alone, on the calibration text."""

    role: str
    layers: list[int]  # Empty for the head and the embedding.


class PolicyRow(Figures):
    """A whole build, on the held-out text."""

    policy: PolicyKind
    bits: int
    rounding: str | None = None  # Format 1 has none.
    tensor_bytes: int
    build: str | None = None  # Such as 4bit or mac128. Format 1 has none.


class BuildRow(Record):
    """What the audit came to for one width, size or Mac."""

    name: str
    file: str  # Of its policy, in the audit's folder.
    chosen: Literal["prior", "fitted"]
    conclusion: str


class Skipped(Record):
    """A module that wasn't measured, and keeps the prior's format."""

    module: str
    reason: str


class Report(Record):
    """What `audit` returns, report.json holds and report.html shows."""

    format: int = FORMAT
    warnings: list[str] = []  # Reasons not to trust any of it.
    source: str
    source_perplexity: float | None = None  # On the held-out text. Format 1 has none.
    bits: int  # The base width of the narrowest build, at which units and roles were measured.
    rounding: str  # As used at this base width, which may not be as asked.
    scheme: str | None
    dtype: str
    prior: str
    measured_at: str
    calibration: TextRecord
    held_out: TextRecord
    verdicts: list[MeasuredVerdict | Verdict]
    roles: list[RoleRow]
    units: list[UnitRow]
    skipped: list[Skipped]
    builds: list[BuildRow] = []  # Format 1 has none.
    chosen: Literal["prior", "fitted"]  # These two are the first build's.
    conclusion: str
    frontier: list[PolicyRow]


def write_report(folder: Path, report: Report) -> None:
    write_atomically(folder / REPORT, json_bytes(report.model_dump()))


def read_report(folder: Path) -> Report:
    """The report in an audit's folder, in this format or an earlier one."""
    path = folder / REPORT
    document = parse_json(path.read_bytes(), path)
    refuse_newer_format(document, FORMAT, path)
    report = validate(document, Report, str(path))
    return _without_false_intervals(report) if report.format == 1 else report


def _without_false_intervals(report: Report) -> Report:
    """Format 1 gave intervals however few its windows of 128 tokens were. Five are needed."""
    doubtful = []
    if report.calibration.tokens <= 4 * 128:
        doubtful += ["units"]
    if report.held_out.tokens <= 4 * 128:
        doubtful += ["verdicts", "roles", "frontier"]
    changes: dict[str, Any] = {}
    for table in doubtful:
        changes[table] = [_without_intervals(row) for row in getattr(report, table)]
    return report.model_copy(update=changes)


def _without_intervals(row: Record) -> Record:
    intervals = [key for key in type(row).model_fields if key.endswith("interval")]
    return row.model_copy(update=dict.fromkeys(intervals))

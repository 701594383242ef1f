"""Printing and saving what the verbs found."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import some
from ...plots import Point, frontier_plot
from ..output import print_table, say


class _Outcome(NamedTuple):
    """The two kinds of report that `quant-recipe` makes, in common terms."""

    points: list[dict[str, Any]]
    chosen_k: int
    measure_key: str
    measure_name: str
    verdict_name: str

    @classmethod
    def of(cls, report: dict[str, Any]) -> _Outcome:
        if "bar" in report:
            return cls(report["evaluated"], report["chosen_k"], "metric", report["metric"], "Passes")
        return cls(report["curve"], report["recommended_k"], "output_divergence", "Divergence", "Recovery")


def save_report(path: Path | None, report: Mapping[str, Any]) -> None:
    from ...documents import json_bytes, write_atomically  # Imported late, as pydantic is slow to start.

    if path:
        write_atomically(path, json_bytes(report))


def save_plot(path: Path | None, report: dict[str, Any]) -> None:
    """The frontier and its knee, from a report of `quant-recipe`."""
    from ...documents import write_atomically

    if not path:
        return
    outcome = _Outcome.of(report)
    placed: dict[int, Point] = {}
    for point in outcome.points:
        k = point["k"]
        placed[k] = (point["exact_bytes"], point[outcome.measure_key], f"k={k}")
    series = {
        "frontier": [placed[k] for k in report["pareto_frontier_ks"]],
        "knee": [placed[report["knee_k"]]],
    }
    write_atomically(path, frontier_plot(series, outcome.measure_name, log=False))


def print_points(report: dict[str, Any]) -> None:
    """Each recipe that `quant-recipe` tried, and the one that it chose."""
    outcome = _Outcome.of(report)
    rows = []
    kept = []
    for point in outcome.points:
        k = point["k"]
        marks = []
        if k in report["pareto_frontier_ks"]:
            marks.append("frontier")
        if k == report["knee_k"]:
            marks.append("knee")
        if k == outcome.chosen_k:
            marks.append("chosen")
            kept = point["kept_units"]
        verdict = f"{point['recovery']:.1%}" if "recovery" in point else point["passes"]
        rows.append((k, f"{point[outcome.measure_key]:.4g}", verdict, f"{point['exact_bytes']:,}", ", ".join(marks)))
    print_table(("Kept", outcome.measure_name, outcome.verdict_name, "Model bytes", ""), rows)
    say(f"Keep {outcome.chosen_k}: {', '.join(kept) or 'nothing'} ({report['measurements']} measurements)")


def print_findings(findings: Sequence[Mapping[str, Any]], shown: int) -> None:
    """A table for each signature, of at most `shown` rows."""
    rows_by_signature = defaultdict(list)
    for finding in findings:
        row = (finding["location"], finding["explanation"], finding["recommend"])
        rows_by_signature[finding["signature"]].append(row)
    for signature, rows in rows_by_signature.items():
        say(f"{signature}: {len(rows)} found")
        print_table(("Where", "Evidence", "Treatment"), rows[:shown])


def print_skipped(skipped: dict[str, str]) -> None:
    names_by_reason = defaultdict(list)
    for name, reason in skipped.items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        say(f"Left in float, as {reason}: {some(names)}")


def print_build_command(policy: Path | None, rounding: str) -> None:
    if policy and policy.exists():
        say(f"To build it: orcasaq convert SRC -o OUT --policy {policy} --rounding {rounding}")

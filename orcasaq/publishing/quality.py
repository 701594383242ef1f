"""The card's figures: a table of evaluations, and a plot of the same ones."""

from collections import defaultdict
from collections.abc import Iterator

from ..artifact.evaluation import EVALUATION_PLOT, Evaluation, Interval
from ..errors import printable
from ..plots import Point, frontier_plot
from .markdown import table, text
from .widths import Width, labels_of

_HEADINGS = (
    "Width",
    "Text",
    "Source perplexity",
    "Perplexity",
    "Change",
    "Mean KL",
    "99th percentile KL",
    "Same top-1",
)


def quality_section(widths: list[Width], has_plot: bool) -> Iterator[str]:
    rows = []
    unmeasured = []
    without_intervals = []
    for width in widths:
        if width.evaluation is None:
            unmeasured.append(width)
            continue
        rows.append(_row(width.label, width.evaluation))
        if not _has_intervals(width.evaluation):
            without_intervals.append(width)
    yield "## Quality"
    if rows:
        shows_intervals = len(without_intervals) < len(rows)
        brackets = ", with 95% intervals in brackets" if shows_intervals else ""
        yield f"Measured against the source by `orcasaq eval`{brackets}."
        yield table(_HEADINGS, rows)
    if without_intervals:
        yield f"Measured on too little text to say how precise the figures are: {labels_of(without_intervals)}."
    if unmeasured:
        yield f"Not measured: {labels_of(unmeasured)}."
    if poor := [width for width in widths if width.is_suspect]:
        yield f"Likely to be poor, with so few bits and no calibration: {labels_of(poor)}."
    if has_plot:
        yield f"![Size against KL divergence]({EVALUATION_PLOT})"


def draw_plot(widths: list[Width]) -> bytes | None:
    """A PNG of those that were measured, if any was. Raises ModuleNotFoundError without matplotlib."""
    series: dict[str, list[Point]] = defaultdict(list)
    for width in widths:
        if width.evaluation:
            point = (width.manifest.summary.tensor_bytes, width.evaluation.kl_mean, width.label)
            series[_series_name(width.evaluation)].append(point)
    return frontier_plot(series) if series else None


def _series_name(evaluation: Evaluation) -> str:
    """One for each text. Two texts can share a name and a length, but the source's perplexity tells them apart."""
    measured_on = f"{printable(evaluation.text.name)}, {evaluation.text.tokens:,} tokens"
    return f"{measured_on}\nsource perplexity {evaluation.source_perplexity:.3f}"


def _has_intervals(evaluation: Evaluation) -> bool:
    intervals = (
        evaluation.perplexity_change_interval,
        evaluation.kl_mean_interval,
        evaluation.kl_p99_interval,
        evaluation.top1_interval,
    )
    return any(intervals)


def _row(label: str, evaluation: Evaluation) -> tuple[str, ...]:
    return (
        label,
        f"{text(evaluation.text.name)}, {evaluation.text.tokens:,} tokens",
        f"{evaluation.source_perplexity:.3f}",
        f"{evaluation.perplexity:.3f}",
        _estimate(evaluation.perplexity_change, evaluation.perplexity_change_interval, "+.2%"),
        _estimate(evaluation.kl_mean, evaluation.kl_mean_interval, ".3g"),
        _estimate(evaluation.kl_p99, evaluation.kl_p99_interval, ".3g"),
        _estimate(evaluation.top1, evaluation.top1_interval, ".1%"),
    )


def _estimate(value: float, interval: Interval, form: str) -> str:
    if interval is None:
        return f"{value:{form}}"
    low, high = interval
    return f"{value:{form}} ({low:{form}} to {high:{form}})"

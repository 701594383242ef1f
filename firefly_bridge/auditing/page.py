"""report.html: a report as one page that needs nothing else."""

import base64
import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import jinja2

from orcasaq.artifact.naming import build_label, width_name
from orcasaq.plots import frontier_plot

from .report import PolicyRow, Report, UnitRow

_DECADES = 2.5  # The heat map's range below its hottest cell.


class _Cell(NamedTuple):
    kl: float
    heat: float  # From 0 to 1.


def render_page(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template("report.html").render(
        dict(report),
        heat_rows=_heat_map(report.units),
        heat_roles=sorted({unit.role for unit in report.units}),
        plot=_plot(report.frontier) if report.frontier else None,
    )


def _heat_map(units: list[UnitRow]) -> dict[tuple[int, ...], dict[str, _Cell]]:
    """Cells by layers, and then by role."""
    hottest = max(1e-12, *(unit.kl for unit in units))
    rows: dict[tuple[int, ...], dict[str, _Cell]] = defaultdict(dict)
    for unit in units:
        decades_below = -math.log10(max(unit.kl, 1e-30) / hottest)
        heat = max(0, 1 - decades_below / _DECADES)
        rows[tuple(unit.layers)][unit.role] = _Cell(unit.kl, heat)
    return rows


def _plot(frontier: list[PolicyRow]) -> str:
    """A PNG in base64."""
    series: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for row in frontier:
        label = (
            "" if row.policy == "fitted" else build_label(row.build or width_name(row.bits))
        )  # A fit has no one width.
        series[row.policy].append((row.tensor_bytes, row.kl, label))
    return base64.b64encode(frontier_plot(series)).decode()

"""An audit's files."""

import base64
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import jinja2

from orcasaq.documents import json_bytes, write_atomically
from orcasaq.planning.policy import Policy
from orcasaq.plots import frontier_plot

_DECADES = 2.5  # The heat map's range below its hottest cell.


def write_report(folder: Path, report: dict[str, Any], policy: Policy) -> None:
    write_atomically(folder / "policy.yaml", policy.to_yaml().encode())
    write_atomically(folder / "report.json", json_bytes(report))
    write_atomically(folder / "report.html", _page(report).encode())


def _page(report: dict[str, Any]) -> str:
    series = defaultdict(list)
    for point in report["frontier"]:
        label = "" if point["policy"] == "fitted" else f"{point['bits']}-bit"
        series[point["policy"]].append((point["tensor_bytes"], point["kl"], label))
    hottest = max(1e-12, *(unit["kl"] for unit in report["units"]))
    rows: dict[tuple[int, ...], dict[str, Any]] = defaultdict(dict)
    for unit in report["units"]:
        heat = max(0, 1 + math.log10(max(unit["kl"], 1e-30) / hottest) / _DECADES)
        rows[tuple(unit["layers"])][unit["role"]] = unit | {"heat": heat}
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template("report.html").render(
        report,
        heat_rows=rows,
        heat_roles=sorted({unit["role"] for unit in report["units"]}),
        plot=base64.b64encode(frontier_plot(series)).decode() if series else None,
    )

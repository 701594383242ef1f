"""Size against error. matplotlib is imported late, as only the `audit` extra installs it."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

Point = tuple[float, float, str]  # Bytes, error, label.

_MARKERS = "osD^v"
_STYLE: dict[Any, bool] = {
    "text.parse_math": False,  # A name may hold dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def frontier_plot(
    series: Mapping[str, Sequence[Point]], measure: str = "Mean KL to the source", log: bool = True
) -> bytes:
    """A PNG with one line for each series. The same points give the same bytes.

    Args:
        series: The points of each line, by its name in the legend.
        measure: What the vertical axis shows.
        log: Whether that is an error. Its axis is then logarithmic, provided that every value is above zero.
    """
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    with rc_context(_STYLE):
        figure = Figure((9, 5), dpi=110, layout="constrained")
        axes = figure.add_subplot()
        lines = []
        for number, points in enumerate(series.values()):
            marker = _MARKERS[number % len(_MARKERS)]
            lines.append(_draw_line(axes, points, marker))
        axes.set_xlabel("Size")
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.set_ylabel(f"{measure} (lower is better)" if log else measure)
        if log and _is_all_positive(series):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(_minor_tick_label)
        axes.grid(alpha=0.25, which="both")
        figure.legend(lines, list(series), loc="outside right upper", fontsize=9, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png")
    return image.getvalue()


def _draw_line(axes: Axes, points: Sequence[Point], marker: str) -> Line2D:
    sizes, errors, _ = zip(*sorted(points))
    (line,) = axes.plot(sizes, errors, marker=marker)
    for size, error, label in points:
        axes.annotate(label, (size, error), xytext=(5, 5), textcoords="offset points", fontsize=8)
    return line


def _is_all_positive(series: Mapping[str, Sequence[Point]]) -> bool:
    for points in series.values():
        for _, error, _ in points:
            if not error > 0:
                return False
    return True


def _minor_tick_label(value: float, _position: float) -> str:
    """Only at 2 and 5 times a power of ten, or the labels would overlap."""
    first_digit = f"{value:e}"[0]
    return f"{value:g}" if first_digit in "25" else ""

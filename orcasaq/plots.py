"""Size against error."""

import io
from collections.abc import Mapping, Sequence

Point = tuple[float, float, str]  # Bytes, error, label.


def frontier_plot(
    series: Mapping[str, Sequence[Point]], measure: str = "Mean KL to the source", log: bool = True
) -> bytes:
    """A PNG with one line for each series."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure((9, 5), dpi=110, layout="constrained")
        axes = figure.add_subplot(xlabel="Size", ylabel=f"{measure} (lower is better)" if log else measure)
        for number, (name, points) in enumerate(series.items()):
            sizes, errors, _ = zip(*sorted(points))
            axes.plot(sizes, errors, marker="osD^v"[number % 5], label=name)
            for size, error, label in points:
                axes.annotate(label, (size, error), (5, 5), textcoords="offset points", fontsize=8)
        if log and all(error > 0 for points in series.values() for _, error, _ in points):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.grid(alpha=0.25, which="both")
        figure.legend(loc="outside right upper", fontsize=9, frameon=False)
        image = io.BytesIO()
        figure.savefig(image, format="png")
    return image.getvalue()

"""What a plot holds, read from the figure that would be saved."""

import pytest
from matplotlib.figure import Figure

from orcasaq.plots import frontier_plot


@pytest.fixture
def draw(monkeypatch):
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))

    def figure_of(series, **options):
        frontier_plot(series, **options)
        return saved.pop()

    return figure_of


def test_each_series_is_a_named_line_in_order_of_size(draw):
    figure = draw({"_prose": [(400, 0.1, "4-bit"), (200, 0.9, "2-bit")], "code": [(300, 0.5, "3-bit")]})
    (axes,) = figure.axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[200, 0.9], [400, 0.1]], [[300, 0.5]]]
    labels = {label.get_text(): label.xy for label in axes.texts}
    assert labels == {"4-bit": (400, 0.1), "3-bit": (300, 0.5), "2-bit": (200, 0.9)}
    assert [name.get_text() for name in figure.legends[0].texts] == ["_prose", "code"]


@pytest.mark.parametrize(("error", "log", "scale"), [(0.1, True, "log"), (0.0, True, "linear"), (0.1, False, "linear")])
def test_the_axis_is_logarithmic_only_if_it_can_show_every_point(draw, error, log, scale):
    figure = draw({"prose": [(200, 0.9, "2-bit"), (400, error, "4-bit")]}, log=log)
    assert figure.axes[0].get_yscale() == scale

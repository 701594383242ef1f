"""How much of a metric a recipe may lose."""

import math
from typing import NamedTuple

from orcasaq.errors import OrcaError

from .metrics import Metric


class Bar(NamedTuple):
    """The loss allowed against the float model: a share of its value (`rel`), or an amount (`abs`)."""

    mode: str
    value: float

    @classmethod
    def parse(cls, text: str) -> Bar:
        mode, _, number = text.lower().partition(":")
        mode = mode.strip()
        try:
            value = float(number)
        except ValueError:
            value = math.nan
        if mode not in ("rel", "abs") or not 0 <= value < math.inf:
            raise OrcaError(f"a bar is rel:X or abs:X with X at least 0, such as rel:0.01 for 1%, not {text!r}")
        return cls(mode, value)

    def threshold(self, baseline: float, metric: Metric) -> float:
        """The worst value that passes."""
        slack = self.value * abs(baseline) if self.mode == "rel" else self.value
        return baseline - slack if metric.higher_is_better else baseline + slack

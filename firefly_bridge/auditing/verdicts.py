"""The OrcaSAQ method's claims, judged by KL saved for each byte spent."""

from typing import Any, NamedTuple

import numpy as np

from ..running.measure import interval

CLAIMS = (("shared", "down"), ("down", "gate_up"), ("down", "attention"), ("shared", "attention"))
NAMES = {"shared": "the shared expert", "down": "down_proj", "gate_up": "gate and up", "attention": "attention"}
FEWEST_WINDOWS = 5  # A bootstrap of fewer says nothing.


class Payoff(NamedTuple):
    """KL saved for each gigabyte spent on a role."""

    value: float
    resampled: np.ndarray


def judge(difference: np.ndarray, windows: int) -> str:
    """Whether a resampled difference is above zero."""
    low, high = interval(difference)
    if windows < FEWEST_WINDOWS or low <= 0 <= high:
        return "inconclusive"
    return "supported" if low > 0 else "contradicted"


def verdicts(payoffs: dict[str, Payoff], windows: int) -> list[dict[str, Any]]:
    results = []
    for higher, lower in CLAIMS:
        claim: dict[str, Any] = {"claim": f"{NAMES[higher]} above {NAMES[lower]}", "higher": higher, "lower": lower}
        if absent := [role for role in (higher, lower) if role not in payoffs]:
            claim |= {
                "verdict": "inconclusive",
                "reason": f"this model has no {NAMES[absent[0]].removeprefix('the ')} to measure",
            }
        else:
            difference = payoffs[higher].resampled - payoffs[lower].resampled
            claim |= {
                "verdict": judge(difference, windows),
                "difference": payoffs[higher].value - payoffs[lower].value,
                "interval": interval(difference),
                "reason": f"{payoffs[higher].value:.3g} against {payoffs[lower].value:.3g} KL saved per GB",
            }
        results.append(claim)
    return results

"""The OrcaSAQ method's claims, judged by KL saved for each byte spent."""

from ..bootstrap import Estimate
from .report import MeasuredVerdict, Outcome, Verdict
from .roles import Payoff

# In each pair, the method gives the first role more bits than the second.
CLAIMS = (("shared", "down"), ("down", "gate_up"), ("down", "attention"), ("shared", "attention"))
NAMES = {"shared": "the shared expert", "down": "down_proj", "gate_up": "gate and up", "attention": "attention"}


def judge(difference: Estimate) -> Outcome:
    """The claim that a difference is above zero."""
    if difference.interval is None:
        return "inconclusive"
    low, high = difference.interval
    if low > 0:
        return "supported"
    if high < 0:
        return "contradicted"
    return "inconclusive"


def judge_claims(payoffs: dict[str, Payoff]) -> list[Verdict]:
    return [_judge_claim(higher, lower, payoffs) for higher, lower in CLAIMS]


def _judge_claim(higher: str, lower: str, payoffs: dict[str, Payoff]) -> Verdict:
    claim = f"{NAMES[higher]} above {NAMES[lower]}"
    for role in (higher, lower):
        if role not in payoffs:
            reason = f"this model has no {NAMES[role].removeprefix('the ')} to measure"
            return Verdict(claim=claim, higher=higher, lower=lower, verdict="inconclusive", reason=reason)

    higher_saves = payoffs[higher].kl_saved_per_gb
    lower_saves = payoffs[lower].kl_saved_per_gb
    difference = higher_saves - lower_saves
    return MeasuredVerdict(
        claim=claim,
        higher=higher,
        lower=lower,
        verdict=judge(difference),
        reason=f"{higher_saves.value:.3g} against {lower_saves.value:.3g} KL saved per GB",
        difference=difference.value,
        interval=difference.interval,
    )

"""How much of the text each expert sees."""

import math

from orcasaq.artifact.manifest import Coverage

from ..running.runner import Runner
from ..running.watching import Traffic
from .hessians import PRIOR_TOKENS_PER_COLUMN

_ROUND_TOKENS = 10_000


def coverage_of(traffic: Traffic) -> Coverage:
    columns = max(site.tensor.shape[-1] for site in traffic.layer.routed)
    tokens = traffic.tokens_of_each_expert()
    return Coverage(
        layer=traffic.layer.number,
        tokens_per_column=round(float(tokens.median()) / columns, 3),
        fewest_tokens_per_column=round(float(tokens.min()) / columns, 3),
        unreached_experts=int((tokens == 0).sum()),
    )


def too_short(runner: Runner, tokens: int) -> str | None:
    """A note, if an average expert will see too little of the text."""
    active = runner.layout.source.active_experts
    routed = [site for site in runner.sites if site.experts]
    if not active or not routed:
        return None
    columns = max(site.tensor.shape[-1] for site in routed)
    tokens_per_column = tokens * active / routed[0].matrices / columns
    if tokens_per_column >= PRIOR_TOKENS_PER_COLUMN:
        return None
    enough = math.ceil(tokens * PRIOR_TOKENS_PER_COLUMN / tokens_per_column / _ROUND_TOKENS) * _ROUND_TOKENS
    return (
        f"The calibration text is short for this model: its {tokens:,} tokens give an expert {tokens_per_column:.2g} "
        f"for each of its {columns:,} columns, so experts will be rounded mostly by what their whole layer sees. "
        f"{enough:,} tokens would do: give that much text as --calib, with --max-tokens {enough}."
    )

"""Getting a release's layout from the runtime that should run it, or else from rules."""

import json
import re
from functools import lru_cache
from operator import itemgetter
from typing import Any

from ...errors import OrcaError
from ...formats.dtypes import FLOATS
from ...runtimes.process import ProbeFailure, ask_probe
from ...source.checkpoint import Checkpoint
from ..experts import ALL_EXPERTS, ONE_EXPERT
from ..families.family import Family, rewrite
from ..inventory import Choices, Inventory
from ..layout import Layout
from .trace import Trace, Untraceable

# A layer of hundreds of experts is traced with this many. It is enough for the usual top-k, and groups, to run.
TRACED_EXPERTS = 16
_COUNTS_EXPERTS = re.compile(r"(^|_)experts$")


class _Unknown(Exception):
    """The runtime can't set the model up."""


def find_layout(source: Checkpoint, family: Family, choices: Choices | None = None) -> Layout:
    inventory = Inventory(source, family, choices or Choices())
    if family.trace == "never":
        return Layout(inventory)
    obstacles: list[str] = []
    for runtime in _runtimes_in_order(inventory):
        try:
            return _traced_layout(inventory, runtime, "; ".join(obstacles))
        except (_Unknown, Untraceable) as obstacle:
            obstacles.append(f"{runtime}: {obstacle}")
        if runtime == "mlx-vlm" and inventory.has_tower and family.has_rules:
            break  # mlx-lm would drop the tower, and this family's rules keep it.
    why = "; ".join(obstacles)
    if family.trace == "always":
        raise OrcaError(f"{source.config['model_type']} is laid out only by tracing a runtime, which failed ({why})")
    return Layout(inventory, why_not_traced=why)


def _runtimes_in_order(inventory: Inventory) -> list[str]:
    """Only mlx-vlm keeps a vision tower."""
    runtimes = inventory.family.runtimes
    return sorted(runtimes, key=lambda runtime: runtime != "mlx-vlm") if inventory.has_tower else list(runtimes)


def _traced_layout(inventory: Inventory, runtime: str, why_not_before: str) -> Layout:
    one_by_one = any(map(ONE_EXPERT.fullmatch, inventory.kept))
    attempts: list[tuple[int | None, bool]] = [(None, False)]
    if one_by_one and (inventory.source.expert_count or 0) > TRACED_EXPERTS:
        attempts.insert(0, (TRACED_EXPERTS, False))
    if not one_by_one and any(map(ALL_EXPERTS.fullmatch, inventory.kept)):
        attempts.append((None, True))  # Releases store fused experts either way round, and only one way can fit.
    obstacles: list[Exception] = []
    for experts, transposed in attempts:
        try:
            return Layout(inventory, _trace(inventory, runtime, experts, transposed), why_not_before)
        except (_Unknown, Untraceable) as obstacle:
            obstacles.append(obstacle)
    raise obstacles[0]


def _trace(inventory: Inventory, runtime: str, experts: int | None, transposed: bool) -> Trace:
    config = inventory.runtime_config()
    left_out = 0
    if experts and (count := inventory.source.expert_count):
        config = _with_fewer_experts(config, count, experts)
        left_out = count - experts
    inputs = []
    for name, weight in inventory.kept.items():
        if experts and (expert := ONE_EXPERT.fullmatch(name)) and int(expert["number"]) >= experts:
            continue
        dtype = "BF16" if weight.scales else weight.dtype  # Encodings are our job, so the runtime sees floats.
        is_turned = transposed and dtype in FLOATS and bool(ALL_EXPERTS.fullmatch(name))
        inputs.append([name, rewrite(inventory.family.trace_as, name), weight.shape, dtype, is_turned])
    answer = _ask(json.dumps({"runtime": runtime, "config": config, "inputs": inputs, "experts_left_out": left_out}))
    if answer["outcome"] == "unknown":
        raise _Unknown(f"it can't set up this model: {answer['detail']}")
    if answer["outcome"] == "unfit":
        raise Untraceable(answer["detail"])
    tensors = sorted(answer["tensors"], key=itemgetter("name"))
    return Trace(runtime=runtime, experts=experts, tensors=tensors)


@lru_cache(maxsize=4)
def _ask(request: str) -> dict[str, Any]:
    try:
        return ask_probe("trace", **json.loads(request))
    except ProbeFailure as failure:
        raise _Unknown(str(failure)) from None


def _with_fewer_experts(section: dict[str, Any], count: int, fewer: int) -> dict[str, Any]:
    changed: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, dict):
            value = _with_fewer_experts(value, count, fewer)
        elif value == count and _COUNTS_EXPERTS.search(key):
            value = fewer
        changed[key] = value
    return changed

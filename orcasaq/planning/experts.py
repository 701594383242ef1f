"""Stacking a layer's routed experts, from either of the layouts that releases use."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import OrcaError, some
from ..source.encodings.weight import Weight
from ..source.slabs import Slab

ONE_EXPERT = re.compile(r"(?P<block>.+)\.experts\.(?P<number>\d{1,9})\.(?P<projection>\w+)\.(?P<leaf>\w+)")
ALL_EXPERTS = re.compile(r"(?P<block>.+)\.experts\.(?P<projection>(gate_up|gate|up|down)_proj)(\.weight)?")


class Stack(NamedTuple):
    """One projection of all of a block's experts."""

    block: str
    projection: str
    leaf: str  # weight or bias
    parts: list[Slab]


class ExpertCollector:
    """Takes a release's weights one by one, and gives back whole stacks."""

    def __init__(self, declared_count: int | None) -> None:
        self._declared_count = declared_count or 0
        self._one_by_one: dict[tuple[str, ...], dict[int, Weight]] = defaultdict(dict)
        self._stacked: dict[str, dict[str, Weight]] = defaultdict(dict)

    def take(self, name: str, weight: Weight) -> bool:
        """Whether it belongs to routed experts."""
        if match := ONE_EXPERT.fullmatch(name):
            self._one_by_one[match.group("block", "projection", "leaf")][int(match["number"])] = weight
            return True
        if (match := ALL_EXPERTS.fullmatch(name)) and len(weight.shape) == 3:
            self._stacked[match["block"]][match["projection"]] = weight
            return True
        return False

    def refuse_incomplete(self) -> None:
        for (block, projection, leaf), by_number in self._one_by_one.items():
            self._refuse_gaps(by_number, f"{block}.experts", f"{projection}.{leaf}")
            _refuse_unlike(by_number)

    def stacks(self) -> Iterator[Stack]:
        for (block, projection, leaf), by_number in self._one_by_one.items():
            parts = [Slab.whole(by_number[number]) for number in sorted(by_number)]
            yield from _unfused(Stack(block, projection, leaf, parts))
        for block, by_projection in self._stacked.items():
            transposed = _is_transposed(by_projection)
            for projection, weight in by_projection.items():
                parts = [part._replace(transposed=transposed) for part in Slab.of_weight(weight, by_matrix=True)]
                yield from _unfused(Stack(block, projection, "weight", parts))

    def _refuse_gaps(self, by_number: dict[int, Weight], prefix: str, suffix: str) -> None:
        for number in range(max(self._declared_count, max(by_number) + 1)):
            if number not in by_number:
                file = by_number[min(by_number)].stored.file
                raise OrcaError(
                    f"expert {number} is missing: no shard has {prefix}.{number}.{suffix} ({file} has its siblings)"
                )


def _refuse_unlike(by_number: dict[int, Weight]) -> None:
    first = by_number[0]
    is_decoded = any(weight.scales for weight in by_number.values())
    for weight in by_number.values():
        same_dtype = is_decoded or weight.stored.dtype == first.stored.dtype
        if weight.shape != first.shape or len(first.shape) > 2 or not same_dtype:
            raise OrcaError(f"{weight.stored} {list(weight.shape)} can't be stacked with {first.stored.name}")


def _unfused(stack: Stack) -> list[Stack]:
    if stack.projection != "gate_up_proj":
        return [stack]
    rows = stack.parts[0].shape[0]
    if rows % 2:
        raise OrcaError(f"{stack.parts[0].weight.stored} can't be halved into gate and up")
    gates = [part.cut(0, rows // 2) for part in stack.parts]
    ups = [part.cut(rows // 2, rows) for part in stack.parts]
    return [stack._replace(projection="gate_proj", parts=gates), stack._replace(projection="up_proj", parts=ups)]


def _is_transposed(by_projection: dict[str, Weight]) -> bool:
    """Fused experts are [2I, H] with [H, I], or both the other way round. No pair of shapes fits both."""
    fused = by_projection.get("gate_up_proj")
    if fused is None:
        return False
    experts, rows, columns = fused.shape
    down_shape = by_projection["down_proj"].shape if "down_proj" in by_projection else ()
    if experts and down_shape == (experts, columns, rows // 2):
        return False
    if experts and down_shape == (experts, columns // 2, rows):
        return True
    found = some(down_shape) or "none"
    raise OrcaError(f"{fused.stored} {list(fused.shape)} has no matching down_proj, found {found}")

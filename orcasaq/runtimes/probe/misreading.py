"""Finding a runtime's `x.astype(module.weight.dtype)` where the weight is packed. It turns activations into integers.

mx.array can't be patched, so each packed weight lends a stand-in for its type, which makes such a cast fail.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .forward import build_graph
from .loading import replaced


class _LentType:
    """It compares as uint32 does, but no operation takes it."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _LentType) or other == mx.uint32

    def __hash__(self) -> int:
        return hash(mx.uint32)


def first_misread(model: Any) -> str | None:
    """The path of the first such module that a forward pass comes to."""
    packed = {id(module): path for path, module in model.named_modules() if _is_packed(module)}
    while True:
        lender, outcome = _lend_types(model, packed)
        if lender is None or outcome == str(build_graph(model)):
            return None
        if outcome.startswith("astype") and _LentType.__name__ in outcome:
            return packed[lender]
        del packed[lender]  # Its type was wanted for something else, and the pass must get beyond that.


def _is_packed(module: Any) -> bool:
    weight = module.get("weight")
    return isinstance(weight, mx.array) and weight.dtype == mx.uint32


def _lend_types(model: Any, packed: dict[int, str]) -> tuple[int | None, str]:
    """Runs a pass. Returns the id of the last module whose type was asked for, and how the pass ended."""
    get_attribute = nn.Module.__getattr__
    lenders: list[int] = []

    class Lending(mx.array):
        lender: int

        @property
        def dtype(self) -> _LentType:
            lenders.append(self.lender)
            return _LentType()

    def watched_get(module: Any, name: str) -> Any:
        value = get_attribute(module, name)
        # A module reads its own weight by key, so this is someone else looking.
        if name == "weight" and id(module) in packed:
            value = Lending(value)
            value.lender = id(module)
        return value

    with replaced(nn.Module, "__getattr__", watched_get):
        outcome = build_graph(model)
    return lenders[-1] if lenders else None, str(outcome)

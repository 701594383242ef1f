"""What would go wrong in a forward pass, found before a build is planned so that the plan can avoid it."""

import re
from collections import Counter
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from .forward import ForwardPass, run_forward
from .misreading import first_misread

_ROUTER = re.compile(r"\.(gate|router)(\.|$)")


class Traps(NamedTuple):
    """Kinds of tensor. A pass may stop early, so what it finds in one layer holds for all."""

    misread: set[str]  # The runtime would take them for floats once they are packed.
    widening: set[str]  # In float32, they would turn the activations and the KV cache to float32.


def kind_of(name: str) -> str:
    return re.sub(r"\d+", "", name)


def find_traps(model: Any, dtypes: dict[str, str]) -> Traps:
    """`dtypes` has the type of each parameter as the release gives it. The model is changed."""
    model.set_dtype(mx.bfloat16)
    model.eval()
    widening = _find_widening(model, _precise_kinds(dtypes))  # In float, as a packed pass may stop early.
    return Traps(_find_misread(model), widening)


def _find_widening(model: Any, precise: set[str]) -> set[str]:
    if not precise or not _run_with_float32(model, precise).is_widened or run_forward(model).is_widened:
        return set()
    return {kind for kind in precise if _run_with_float32(model, {kind}).is_widened}


def _find_misread(model: Any) -> set[str]:
    floats = {path: module for path, module in model.named_modules() if _is_packable(path, module)}
    try:
        nn.quantize(model, 32, 8, class_predicate=_is_packable)
    except Exception:  # The check of the plan will say more.
        return set()
    misread, result = _put_back_misread(model, floats)
    if result.error:  # Routers seldom get packed, so they mustn't hide what comes after them.
        routers = {kind_of(f"{path}.weight") for path in floats if _ROUTER.search(path)}
        _put_back(model, floats, routers)
        more, result = _put_back_misread(model, floats)
        misread |= more
    if not result.error:
        return misread
    # Some runtimes multiply by a head's or a table's weight themselves.
    outer = {kind_of(f"{path}.weight") for path in floats if not re.search(r"\.\d+\.", path)}
    for kind in sorted(outer - misread):
        packed = dict(model.named_modules())
        _put_back(model, floats, {kind})
        if not run_forward(model).error:
            return misread | {kind}
        _put_back(model, packed, {kind})
    return misread


def _put_back_misread(model: Any, floats: dict[str, Any]) -> tuple[set[str], ForwardPass]:
    """Returns their kinds, and a pass of the model that is left."""
    misread: set[str] = set()
    while (path := first_misread(model)) in floats:
        misread.add(kind_of(f"{path}.weight"))
        _put_back(model, floats, misread)
    return misread, run_forward(model)


def _put_back(model: Any, modules: dict[str, Any], kinds: set[str]) -> None:
    chosen = [(path, module) for path, module in modules.items() if kind_of(f"{path}.weight") in kinds]
    model.update_modules(tree_unflatten(chosen))


def _is_packable(_: str, module: Any) -> bool:
    is_matrix = "Linear" in type(module).__name__ or isinstance(module, nn.Embedding)
    return is_matrix and hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0


def _precise_kinds(dtypes: dict[str, str]) -> set[str]:
    """Those that aren't in the release's usual 16-bit type."""
    halves = Counter(dtype for dtype in dtypes.values() if dtype in ("BF16", "F16"))
    usual = max(halves, key=halves.__getitem__, default=None)
    return {kind_of(name) for name, dtype in dtypes.items() if dtype in ("F32", "BF16", "F16") and dtype != usual}


def _run_with_float32(model: Any, kinds: set[str]) -> ForwardPass:
    usual = []
    for name, value in tree_flatten(model.parameters()):
        if value.dtype == mx.bfloat16 and kind_of(name) in kinds:
            usual.append((name, value))
    if not usual:
        return ForwardPass()
    model.update(tree_unflatten([(name, value.astype(mx.float32)) for name, value in usual]))
    result = run_forward(model)
    model.update(tree_unflatten(usual))
    return result

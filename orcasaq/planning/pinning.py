"""Writing a choice of formats down as a policy that a person can read, and that gives the same build again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from glob import escape
from typing import Any

from ..formats.quant import Quant
from .layout import Layout
from .matching import TensorIndex
from .plan import Build
from .policy import Policy, Rule
from .roles import LAYER
from .tensors import ModelTensor


def pinned(build: Build, quants: Mapping[ModelTensor, Quant], name: str, description: str) -> Policy:
    """The build's policy at its base width, with these tensors at other formats, and nothing left flexible."""
    settings = {quant: quant_settings(quant, build.policy) for quant in sorted(set(quants.values()))}
    rules = [rule.model_copy(update={"flexible": False}) for rule in build.policy.rules]
    rules = [rule for rule in rules if rule.sets_something]
    index = index_of(build.layout)
    for quant, its_settings in settings.items():
        rules += rules_for(index, [tensor for tensor in quants if quants[tensor] == quant], its_settings)
    changes = {"name": name, "description": description, "base_bits": build.bits, "rules": tuple(rules)}
    return build.policy.model_copy(update=changes)


def quant_settings(quant: Quant, policy: Policy) -> dict[str, Any]:
    """What a rule of this policy must say to give the format."""
    if not quant.is_affine:
        return {"mode": quant.mode}
    if policy.in_mode(quant) != quant:
        return quant.config_entry() | {"mode": quant.mode}
    return quant.config_entry()


def index_of(layout: Layout) -> TensorIndex:
    return TensorIndex(layout.forms, layout)


def rules_for(index: TensorIndex, tensors: list[ModelTensor], settings: dict[str, Any]) -> Iterator[Rule]:
    """Rules that select just these tensors. Modules that are wanted in the same layers share one."""
    by_module = defaultdict(list)
    for tensor in tensors:
        by_module[LAYER.sub("", tensor.path), tensor.layer is None].append(tensor)
    modules_by_layers = defaultdict(list)
    by_full_path = []
    for (module, is_outside_layers), alike in by_module.items():
        layers = _as_ranges(tensor.layer or 0 for tensor in alike)
        selector = Rule.model_validate({"pattern": escape(module), "layers": layers, **settings})
        if is_outside_layers or index.matching(selector) != set(alike):  # Another name may end the same way.
            by_full_path += alike
        else:
            modules_by_layers[layers].append(escape(module))
    for layers, modules in modules_by_layers.items():
        yield Rule.model_validate({"layers": layers, "pattern": modules, **settings})
    if by_full_path:
        yield Rule.model_validate({"pattern": [escape(tensor.path) for tensor in by_full_path], **settings})


def _as_ranges(layers: Iterable[int]) -> tuple[str, ...]:
    runs: list[list[int]] = []
    for layer in sorted(set(layers)):
        if runs and runs[-1][-1] == layer - 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return tuple(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

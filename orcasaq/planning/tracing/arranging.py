"""From a trace to the tensors of a build."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import prod

from ...source.encodings.weight import Weight
from ...source.formulas import OPERATIONS, Formula
from ...source.slabs import Slab
from ..experts import ONE_EXPERT
from ..families.family import MLX_NAMES
from ..roles import Role, role_of
from ..tensors import Home, ModelTensor
from .trace import Node, Trace, TracedTensor, Untraceable
from .views import as_slabs, follow

MOST_COMPUTED_VALUES = 1 << 26  # A formula is worked out whole, in memory.
_NUMBERING = re.compile(r"(?<=[._])\d+(?=\.)")


def arrange(trace: Trace, weights: Mapping[str, Weight], expert_count: int | None) -> list[ModelTensor]:
    """A matrix that the runtime joins from several projections gives a tensor for each."""
    tensors = []
    for traced in trace.tensors:
        try:
            tensor = _tensor(traced, weights)
            if trace.experts and expert_count and any(map(ONE_EXPERT.fullmatch, traced.tree.sources())):
                tensor = _with_every_expert(tensor, trace.experts, expert_count, weights)
        except Untraceable as reason:
            raise Untraceable(f"in {traced.name}, {reason}") from None
        tensors += _siblings(tensor) if tensor.is_matrix else [tensor]
    return tensors


def _tensor(traced: TracedTensor, weights: Mapping[str, Weight]) -> ModelTensor:
    shifted = _without_added_one(traced.tree)
    tree = shifted or traced.tree
    path = traced.name.removesuffix(".weight")
    tensor = ModelTensor(
        traced.name,
        path,
        tree.shape,
        (),
        add_one=shifted is not None,
        widens=traced.widens,
        traced_role=_role(traced, path),
    )
    try:
        runs = follow(tree, weights)
        if len(runs) == 1 and runs[0].is_whole_weight and not traced.quantizable:
            parts = Slab.of_weight(runs[0].weight, by_matrix=False)  # Its bytes are the same in any shape.
        else:
            parts = as_slabs(runs, tree.shape)
    except Untraceable:
        formula = _formula(traced.tree, weights)
        return replace(tensor, formula=formula, parts=formula.operands, add_one=False)
    obstacle = None
    if traced.misread_when_packed:
        obstacle = "the runtime would take its packed weight for a float one"
    elif not traced.quantizable:
        obstacle = "the runtime keeps it as a bare array"
    return replace(tensor, parts=tuple(parts), is_traced_module=traced.quantizable, obstacle=obstacle)


def _role(traced: TracedTensor, path: str) -> Role:
    """Policies were written against the usual names, so those decide where they are known."""
    by_name = role_of(path)
    if by_name == "other" or (traced.role in ("routed", "vision") and by_name != "shared"):
        return traced.role
    return by_name


def _without_added_one(tree: Node) -> Node | None:
    """What a tree adds 1 to, if that is its last step and changes no type."""
    if tree.op != "Add":
        return None
    for value, added in (tree.inputs, tree.inputs[::-1]):
        steps = list(added.walk())
        is_one = all(step.op in ("Broadcast", "AsType") for step in steps[:-1]) and steps[-1].argument == 1
        if is_one and value.op == "Input":
            return value
    return None


def _formula(tree: Node, weights: Mapping[str, Weight]) -> Formula:
    operands = tuple(Slab.whole(weights[name]) for name in tree.sources())
    for node in tree.walk():
        if node.op not in OPERATIONS:
            raise Untraceable(f"it applies {node.op}")
        if prod(node.shape) > MOST_COMPUTED_VALUES:
            raise Untraceable("it computes a large tensor")
    for operand in operands:
        weight = operand.weight
        if not operand.rows or weight.row_order or (weight.scales and len(weight.shape) > 2):
            raise Untraceable(f"it computes with {weight.name}")
    return Formula(tree, operands)


def _with_every_expert(tensor: ModelTensor, traced: int, count: int, weights: Mapping[str, Weight]) -> ModelTensor:
    """Each further expert is treated as the first was, provided that the traced ones were."""
    of_first = [part for part in tensor.parts if ".experts.0." in part.weight.name]
    parts: list[Slab] = []
    for number in range(count):
        for part in of_first:
            name = part.weight.name.replace(".experts.0.", f".experts.{number}.")
            parts.append(Slab(weights[name], part.rows, part.columns, part.transposed))
    of_traced = len(of_first) * traced
    rest = tensor.parts[of_traced:]  # A runtime may stack the shared expert after them.
    is_alike = of_first and tensor.parts[:of_traced] == tuple(parts[:of_traced])
    if tensor.formula or not is_alike or any(ONE_EXPERT.fullmatch(part.weight.name) for part in rest):
        raise Untraceable("its experts aren't stacked alike")
    shape = (tensor.shape[0] + count - traced, *tensor.shape[1:])
    if sum(prod(part.shape) for part in (*parts, *rest)) != prod(shape):
        raise Untraceable("its first axis doesn't count experts")
    return replace(tensor, shape=shape, parts=(*parts, *rest))


def _siblings(joined: ModelTensor) -> list[ModelTensor]:
    """Policies, calibration and the audit all speak of q_proj and k_proj, wherever the runtime keeps their rows."""
    by_projection: dict[str, list[tuple[int, Slab]]] = defaultdict(list)
    for row, part in joined.placed_parts():
        module = _NUMBERING.sub("", part.weight.name).removesuffix(".weight")
        leaf = module.rpartition(".")[2]
        by_projection[MLX_NAMES.get(leaf, leaf)].append((row, part))
    *stack, height, columns = joined.shape
    in_every_matrix = all(len({row // height for row, _ in placed}) == prod(stack) for placed in by_projection.values())
    if len(by_projection) == 1 or not in_every_matrix:
        return [joined]
    siblings = []
    for leaf, placed in by_projection.items():
        path = f"{joined.path.rpartition('.')[0]}.{leaf}"
        rows = sum(part.shape[0] for _, part in placed) // prod(stack)
        home = Home(joined.name, joined.shape, tuple(row for row, _ in placed))
        parts = tuple(part for _, part in placed)
        siblings.append(
            replace(joined, name=f"{path}.weight", path=path, shape=(*stack, rows, columns), parts=parts, home=home)
        )
    return siblings


def by_source(tensors: list[ModelTensor], weights: Mapping[str, Weight]) -> dict[ModelTensor, list[ModelTensor]]:
    """Each of the release's weights as a tensor, with what the build makes of it. Experts stay in their stacks."""
    made_from: dict[str, list[ModelTensor]] = {name: [] for name in weights}
    forms = {}
    for tensor in tensors:
        if tensor.role == "routed":
            forms[tensor] = [tensor]
        for name in tensor.sources:
            made_from[name].append(tensor)
    for name, made in made_from.items():
        if made and made[0].role == "routed":
            continue
        is_the_weight_itself = len(made) == 1 and made[0].is_all_of(weights[name])
        forms[made[0] if is_the_weight_itself else as_released(weights[name], made)] = made
    return forms


def as_released(weight: Weight, made: list[ModelTensor]) -> ModelTensor:
    path = weight.name.removesuffix(".weight")
    role = None
    if made:
        role = made[0].role
        if made[0].layer is not None:
            path = f"{made[0].path.rpartition('.')[0]}.{path.rpartition('.')[2]}"
    parts = Slab.of_weight(weight, by_matrix=False)
    return ModelTensor(weight.name, path, weight.shape, tuple(parts), traced_role=role)

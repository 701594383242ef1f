"""Applying a policy to a layout, and refusing what the runtime couldn't load."""

from collections import defaultdict
from typing import NamedTuple

from ..errors import OrcaError, some
from ..formats import DTYPES, GROUP_SIZES, Width
from .layout import Layout, Tensor
from .policy import Policy, Rule, layer_range, matching_patterns
from .roles import LINEAR_ROLES


class Entry(NamedTuple):
    """A tensor's width in one build. `remark` says why it is float, or why its group shrank."""

    tensor: Tensor
    width: Width | None
    remark: str = ""

    @property
    def nbytes(self) -> int:
        size = self.tensor.size
        return self.width.nbytes(size) if self.width else size * DTYPES[self.tensor.dtype].itemsize


class Selection:
    """The tensors that a policy quantizes, each with its rules. It is the same at every base width."""

    def __init__(self, layout: Layout, policy: Policy) -> None:
        self.layout, self.policy = layout, policy
        self.rules: dict[Tensor, list[Rule]] = {}
        for whole in layout.tensors:
            halves = {tensor: self._matching(tensor) for tensor in layout.split(whole)}
            wanted = any(self._selected(*half) and policy.width(half[1], 4) for half in halves.items())
            self.rules |= halves if wanted or whole.fp8 else {whole: self._matching(whole)}
        for number, rule in enumerate(policy.rules, 1):
            self._check_rule(rule, f"policy {policy.name}, rule {number} ({rule})")

    def entries(self, base: int) -> tuple[Entry, ...]:
        entries = tuple(self._entry(tensor, rules, base) for tensor, rules in self.rules.items())
        for fused, siblings in fused_groups(self.layout, entries).items():
            if len({entry.width for entry in siblings}) > 1:
                widths = some(f"{entry.tensor.path} is {entry.width or 'float'}" for entry in siblings)
                raise OrcaError(f"the runtime fuses these into {fused}, so they need one width, but {widths}")
        return entries

    def _matching(self, tensor: Tensor) -> list[Rule]:
        return [rule for rule in self.policy.rules if rule.matches(tensor)] if tensor.is_matrix else []

    def _selected(self, tensor: Tensor, rules: list[Rule]) -> bool:
        marked = tensor.fp8 if self.layout.fp8 else tensor.role in LINEAR_ROLES
        return tensor.is_matrix and (marked or any(rule.include_float for rule in rules))

    def _bare_router(self, tensor: Tensor) -> bool:
        return tensor.role == "router" and not self.layout.family.linear_router

    def _check_rule(self, rule: Rule, label: str) -> None:
        matched = [tensor for tensor, rules in self.rules.items() if any(rule is other for other in rules)]
        used = {pattern for tensor in matched if rule.pattern for pattern in matching_patterns(tensor, rule.pattern)}
        for pattern in rule.pattern:
            if pattern not in used:
                raise OrcaError(f"{label[:200]}: the pattern {pattern!r} matches no weight matrix of this model")
        for span in rule.layers:
            if not any(tensor.layer in layer_range(span) for tensor in matched):
                raise OrcaError(f"{label} matches no weight matrix in layers {span}")
        if rule.keep_float or not matched:
            return
        routers = [tensor for tensor in matched if self._bare_router(tensor)]
        if routers and ("router" in rule.role or len(routers) == len(matched)):
            raise OrcaError(
                f"{label}: the router {routers[0].path} is a bare array in the runtime, which can't load it quantized"
            )
        specific = rule.pattern or rule.layers or (rule.role and not set(rule.role) & {*LINEAR_ROLES, "other"})
        if specific and not any(self._selected(tensor, self.rules[tensor]) for tensor in matched):
            raise OrcaError(
                f"{label} matches only tensors that stay float, such as {matched[0].path}; add include_float: true"
            )

    def _entry(self, tensor: Tensor, rules: list[Rule], base: int) -> Entry:
        if not self._selected(tensor, rules):
            unmarked = "not FP8 in the source" if self.layout.fp8 else "not attention or an MLP"
            return Entry(tensor, None, unmarked if tensor.is_matrix else "not a weight matrix")
        if self._bare_router(tensor):
            return Entry(tensor, None, "the runtime keeps the router as a bare array")
        width = self.policy.width(rules, base)
        if width is None:
            return Entry(tensor, None, "kept float by the policy")
        fitted, columns = narrowed(tensor, width), tensor.shape[-1]
        if fitted is None:
            return Entry(tensor, None, f"no group size divides its input width of {columns}")
        if fitted != width:
            return Entry(tensor, fitted, f"groups of {width.group_size} don't divide its input width of {columns}")
        return Entry(tensor, width)


def narrowed(tensor: Tensor, width: Width) -> Width | None:
    """With the largest group, no larger than asked for, that divides the tensor's rows."""
    sizes = [size for size in GROUP_SIZES if size <= width.group_size and tensor.shape[-1] % size == 0]
    return Width(width.bits, sizes[-1]) if sizes and tensor.size else None


def fused_groups(layout: Layout, entries: tuple[Entry, ...]) -> dict[str, list[Entry]]:
    """Entries by the module that holds them at run time. All in one group share a width."""
    groups = defaultdict(list)
    for entry in entries:
        if entry.tensor.is_matrix:
            groups[layout.family.fused_path(entry.tensor.path)].append(entry)
    return groups

"""Applying a policy to a layout, and refusing what the runtime couldn't load."""

from functools import cache, partial
from itertools import product

from ..errors import OrcaError, some
from ..formats.quant import AFFINE, BITS, FLOAT_MODES, GROUP_SIZES, Quant
from ..rounding.methods import Quantize, Repack, Rounding
from .copying import find_repack
from .entries import Entry, fused_groups
from .families.family import matches
from .layout import Layout
from .matching import TensorIndex, Tensors
from .policy import Policy, Rule
from .roles import LINEAR_ROLES
from .tensors import ModelTensor

NOT_COPIED = "not copied"
_MAX_LABEL_LENGTH = 200


class Selection:
    """Which of a layout's tensors a policy quantizes, and which rules decide for each. It serves every base width."""

    def __init__(self, layout: Layout, policy: Policy) -> None:
        self.layout = layout
        self.policy = policy
        self.kept_float: Tensors = set()  # On purpose, by a rule.
        self._included: Tensors = set()
        self._bits_rule: dict[ModelTensor, Rule] = {}
        self._mode: dict[ModelTensor, str | None] = {}
        self._group_size: dict[ModelTensor, int] = {}
        self._any_width: Tensors = set()
        self._any_group_size: Tensors = set()
        self._repack_of = cache(partial(find_repack, layout))  # It looks at every expert.

        every_form = set(layout.forms if layout.trace else [*layout.tensors, *layout.forms])
        self._matrices = {tensor for tensor in every_form if tensor.is_matrix}
        self._index = TensorIndex(every_form, layout)
        kind = "moe" if layout.is_moe else "dense"
        rules = {number: rule for number, rule in enumerate(policy.rules, 1) if rule.when in (None, kind)}
        for rule in rules.values():
            self._apply(rule)

        self.tensors = layout.forms if layout.trace else self._forms_by_rules()
        self._in_build = set(self.tensors)
        self._unquantizable = {tensor for tensor in self.tensors if tensor.obstacle}
        for number, rule in rules.items():
            if fault := self._find_fault(rule):
                label = f"policy {policy.name}, rule {number} ({rule})"
                raise OrcaError(f"{label[:_MAX_LABEL_LENGTH]}: {fault}")

    def entries(self, base: int, rounding: Rounding) -> tuple[Entry, ...]:
        entries = tuple(self._entry(tensor, base, rounding) for tensor in self.tensors)
        for fused, siblings in fused_groups(self.layout, entries).items():
            if len({entry.quant for entry in siblings}) > 1:
                widths = some(f"{entry.tensor.path} is {entry.quant or 'float'}" for entry in siblings)
                raise OrcaError(f"the runtime fuses these into {fused}, so they need one width, but {widths}")
        return entries

    def flexible_quants(self, tensor: ModelTensor, base: int) -> list[Quant]:
        """The formats that a sized build may choose from. There are none unless the policy leaves its width open."""
        if tensor not in self._any_width:
            return []
        is_open = tensor in self._any_group_size and base not in self.policy.group_size
        group_sizes = GROUP_SIZES if is_open else [self._group_size_of(tensor, base)]
        return [Quant(bits, group_size) for bits, group_size in product(BITS, group_sizes)]

    def entry_for(self, tensor: ModelTensor, wanted: Quant, rounding: Rounding) -> Entry:
        """What becomes of a matrix that is wanted in this format. What can be copied is never rounded, or widened."""
        exact = tensor.parts[0].weight.exact_quant
        repack = self._repack_of(tensor) if exact and wanted.bits >= exact.bits else None
        if isinstance(repack, Repack):
            return Entry(tensor, repack)
        columns = tensor.shape[-1]
        quant = wanted.fitted_to(columns)
        if quant is None or not tensor.size:
            return Entry.copied(self.layout, tensor, f"no group size divides its input width of {columns}")
        action = Quantize(quant, rounding if quant.is_affine else Rounding.NEAREST, self.layout.dtype)
        if repack:
            return Entry(tensor, action, f"{NOT_COPIED}, as {repack}")
        if quant != wanted:
            return Entry(tensor, action, f"groups of {wanted.group_size} don't divide its input width of {columns}")
        return Entry(tensor, action)

    def _forms_by_rules(self) -> list[ModelTensor]:
        """A float tensor that stays float is copied whole, for the runtime to split."""
        tensors = []
        for whole in self.layout.tensors:
            halves = self.layout.split(whole)
            is_split = whole.is_encoded or any(map(self._is_quantized, halves))
            tensors += halves if is_split and not matches(self.layout.family.keep_float, whole.path) else [whole]
        return tensors

    def _apply(self, rule: Rule) -> None:
        matched = self._index.matching(rule)
        if rule.keep_float:
            self.kept_float |= matched
        if rule.sets_bits or rule.mode or rule.include_float:
            self.kept_float -= matched
        if rule.include_float:
            self._included |= matched
        if rule.sets_bits:
            self._bits_rule |= dict.fromkeys(matched, rule)
        if rule.sets_bits or rule.mode:  # A width alone undoes an earlier rule's mode.
            self._mode |= dict.fromkeys(matched, rule.mode)
            self._any_width -= matched
        if rule.group_size and rule.mode not in FLOAT_MODES:
            self._group_size |= dict.fromkeys(matched, rule.group_size)
            self._any_group_size -= matched
        if rule.flexible:
            self._any_width |= matched
            self._any_group_size |= matched

    def _is_eligible(self, tensor: ModelTensor) -> bool:
        """Siblings that the runtime joins are quantized together or not at all."""
        if not tensor.is_matrix:
            return False
        siblings = self.layout.fused_with(tensor) if tensor.home else [tensor]
        return all(self.layout.is_marked(sibling) or sibling in self._included for sibling in siblings)

    def _is_quantized(self, tensor: ModelTensor) -> bool:
        return self._is_eligible(tensor) and tensor not in self.kept_float

    def _find_fault(self, rule: Rule) -> str | None:
        if not self._index.has_any(rule.role):  # One policy may serve dense and sparse models.
            return None
        matched = self._index.matching(rule) & self._in_build
        if not rule.keep_float:  # That alone means something for other tensors too.
            matched &= self._matrices
        for pattern in rule.pattern:
            if matched.isdisjoint(self._index.named(pattern)):
                return f"the pattern {pattern!r} matches no weight matrix of this model"
        for layers in rule.layers:
            if matched.isdisjoint(self._index.in_layers(layers)):
                return f"it matches no weight matrix in layers {layers}"
        if rule.keep_float or not matched:
            return None
        blocked = matched & self._unquantizable
        named = {tensor for tensor in blocked if tensor.role == "router" and "router" in rule.role}
        if named or blocked == matched:
            first = min(named or blocked, key=lambda tensor: tensor.path)
            return f"{first.path} can't be quantized: {first.obstacle}"
        names_float_roles = rule.role and set(rule.role).isdisjoint({*LINEAR_ROLES, "other"})
        is_specific = rule.pattern or rule.layers or names_float_roles
        if is_specific and not any(map(self._is_eligible, matched)):
            return f"it matches only tensors that stay float, such as {_first_path(matched)}; add include_float: true"
        return None

    def _entry(self, tensor: ModelTensor, base: int, rounding: Rounding) -> Entry:
        if reason := self._reason_to_stay_float(tensor):
            return Entry.copied(self.layout, tensor, reason)
        return self.entry_for(tensor, self._wanted(tensor, base), rounding)

    def _wanted(self, tensor: ModelTensor, base: int) -> Quant:
        mode = self._mode.get(tensor)
        if mode in FLOAT_MODES:
            return Quant.of_mode(mode)
        rule = self._bits_rule.get(tensor)
        affine = Quant(rule.bits_at(base) if rule else base, self._group_size_of(tensor, base))
        return affine if mode == AFFINE else self.policy.in_mode(affine)

    def _group_size_of(self, tensor: ModelTensor, base: int) -> int:
        return self._group_size.get(tensor, self.policy.group_size_at(base))

    def _reason_to_stay_float(self, tensor: ModelTensor) -> str | None:
        if not tensor.is_matrix:
            return "not a weight matrix"
        if not self._is_eligible(tensor):
            return "not quantized in the source" if self.layout.is_encoded else "not attention or an MLP"
        if tensor.obstacle:
            return tensor.obstacle
        if matches(self.layout.family.keep_float, tensor.path):
            return "kept float by the family"
        if tensor in self.kept_float:
            return "kept float by the policy"
        return None


def _first_path(tensors: Tensors) -> str:
    return min(tensor.path for tensor in tensors)

"""A release's weights, arranged as the tensors that MLX expects."""

from collections import defaultdict
from functools import cached_property

from ..errors import OrcaError
from .float_types import FloatTypes
from .inventory import Choices, Inventory
from .roles import LINEAR_ROLES
from .rules import arrange_by_rules
from .tensors import ModelTensor
from .tracing.arranging import arrange, by_source
from .tracing.trace import Trace, Untraceable


class Layout:
    """A release as its runtime sees it: which tensors a build has, where each comes from, and what is dropped.

    It is the same for every policy and width. `tensors` follow the release, with experts stacked, and `split` gives
    the forms that one takes in a build. With a trace, a build holds just what the runtime's model does. By rules,
    it keeps the release's names where it can, and leaves the rest to the runtime.
    """

    def __init__(self, inventory: Inventory, trace: Trace | None = None, why_not_traced: str = "") -> None:
        self.inventory = inventory
        self.source = inventory.source
        self.family = inventory.family
        self.weights = inventory.weights
        self.trace = trace
        self.why_not_traced = why_not_traced  # By the runtimes that were tried first, or by any.
        self.dropped = dict(inventory.dropped)
        self._forms = self._arrange_by(trace) if trace else arrange_by_rules(inventory)
        self.tensors = sorted(self._forms, key=in_model_order)
        self._refuse_missing_layer()
        self.is_encoded = any(tensor.is_encoded for tensor in self.tensors)
        self.float_types = FloatTypes(self.forms if trace else self.tensors, inventory.choices.dtype)

    @property
    def dtype(self) -> str:
        """The one 16-bit type of this release's builds."""
        return self.float_types.dtype

    @property
    def choices(self) -> Choices:
        """Those of the user's that change something."""
        asked = self.inventory.choices
        has_mtp = self.family.keep_mtp and any(map(self.is_mtp, self.weights))
        return Choices(None if asked.dtype == self.float_types.released else asked.dtype, asked.mtp or not has_mtp)

    @property
    def runtime(self) -> str:
        """The one that its builds are made for."""
        return self.trace.runtime if self.trace else self.family.runtimes[0]

    @property
    def tied(self) -> bool:
        return self.inventory.tied

    @cached_property
    def depth(self) -> int:
        """Multi-token prediction layers don't count."""
        return self.source.depth or 1 + max(tensor.layer or 0 for tensor in self.tensors)

    @cached_property
    def is_moe(self) -> bool:
        return any(tensor.role == "routed" for tensor in self.tensors)

    @cached_property
    def head(self) -> ModelTensor | None:
        """The matrix that gives the logits. Where the two are tied, that is the token embedding."""
        outer = [tensor for tensor in self.forms if tensor.is_matrix and tensor.layer is None]
        outer = [tensor for tensor in outer if not self.is_mtp(tensor.name)]
        heads = [tensor for tensor in outer if tensor.role == "head"]
        # Tables of positions have fewer rows, and tables with a slice for each layer have more columns.
        candidates = heads or [tensor for tensor in outer if tensor.role == "embedding"]
        hidden_size = self.source.setting("hidden_size")
        return max(candidates, key=lambda tensor: (tensor.shape[-1] == hidden_size, tensor.shape[0]), default=None)

    @cached_property
    def forms(self) -> list[ModelTensor]:
        forms: dict[ModelTensor, None] = {}
        for its_forms in self._forms.values():
            forms |= dict.fromkeys(its_forms)
        return sorted(forms, key=in_model_order)

    def split(self, tensor: ModelTensor) -> list[ModelTensor]:
        """Such as the two halves of MLA's kv_b_proj. There are none if the runtime doesn't load the tensor."""
        return self._forms.get(tensor, [tensor])

    def is_mtp(self, name: str) -> bool:
        return self.inventory.is_mtp(name)

    def is_marked(self, tensor: ModelTensor) -> bool:
        """Whether a policy quantizes it with no rule that says so."""
        if self.is_encoded:
            return tensor.is_encoded
        is_lookup_table = tensor.role == "embedding" and tensor.layer is not None  # N-gram tables rival the experts.
        return tensor.role in LINEAR_ROLES or is_lookup_table

    def is_zero_centered(self, norm: str) -> bool:
        """Whether the release stores this norm's gain minus 1."""
        return self.family.zero_centered_norms or norm in self._shifted

    def fused_path(self, tensor: ModelTensor) -> str:
        """The module that holds its rows at run time."""
        if self.trace:
            return tensor.stored_name.removesuffix(".weight")
        return self.family.fused_path(tensor.path)

    def fused_with(self, tensor: ModelTensor) -> list[ModelTensor]:
        """The matrices that the runtime holds in one module with this one, itself included."""
        return self._by_fused_path.get(self.fused_path(tensor), [tensor])

    @cached_property
    def _by_fused_path(self) -> dict[str, list[ModelTensor]]:
        groups = defaultdict(list)
        for tensor in self.forms:
            if tensor.is_matrix:
                groups[self.fused_path(tensor)].append(tensor)
        return groups

    @cached_property
    def _shifted(self) -> set[str]:
        return {tensor.sources[0] for tensor in self.forms if tensor.is_shifted}

    def _arrange_by(self, trace: Trace) -> dict[ModelTensor, list[ModelTensor]]:
        kept = self.inventory.kept
        forms = by_source(arrange(trace, kept, self.source.expert_count), kept)
        unused = [tensor.name for tensor, its_forms in forms.items() if not its_forms]
        pair = self.inventory.stored_pair
        if pair and self.inventory.has_own_head and pair.head.name in unused:
            raise OrcaError(f"{pair.head} differs from the embedding, but {trace.runtime} always ties the two")
        if len({tensor.name for its_forms in forms.values() for tensor in its_forms}) < len(trace.tensors):
            raise Untraceable("it gives several tensors one name")
        if unused:
            self.dropped[f"tensors that {trace.runtime} doesn't load"] = unused
        return forms

    def _refuse_missing_layer(self) -> None:
        present = {tensor.layer for tensor in self.tensors} - {None}
        if self.trace or not present:  # A trace was held against the runtime's model.
            return
        depth = self.source.depth or 0
        for layer in range(depth):
            if layer not in present:
                raise OrcaError(f"layer {layer} of {depth} is missing: no shard has any of its tensors")


def in_model_order(tensor: ModelTensor) -> tuple[int, str]:
    return tensor.layer or 0, tensor.name

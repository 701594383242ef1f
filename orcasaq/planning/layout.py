"""Arranging a release's weights as the tensors that MLX expects."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from ..errors import OrcaError
from ..source.checkpoint import Checkpoint
from ..source.encodings.registry import read_weights
from ..source.encodings.weight import Hints, Weight
from ..source.headers import MAX_NAME_LENGTH
from ..source.slabs import Slab
from .experts import ExpertCollector
from .families.family import Family, matches
from .families.trial import find_fault
from .float_types import FloatTypes
from .roles import layer_of, role_of
from .tensors import LATENT_HALVES, ModelTensor
from .tied_head import TIE_KEY, find_stored_pair

_MTP = re.compile(r"(^|\.)mtp(_layers)?\.")
_LATENT = ".kv_b_proj.weight"


class Layout:
    """A release as its runtime sees it: which tensors a build has, where each comes from, and what is dropped.

    It is the same for every policy and width.
    """

    def __init__(self, source: Checkpoint, family: Family) -> None:
        self.source = source
        self.family = family
        self._depth = source.depth
        self._try_users_patterns()
        contents = read_weights(source, Hints(family.per_head_kv_scales, family.sharded_qkv))
        self.weights = contents.weights
        self.stored_pair = find_stored_pair(source)
        self.dropped: dict[str, list[str]] = defaultdict(list)  # Names in the release, by reason.
        if contents.leftovers:
            self.dropped["activation scales, KV scales and recorded shapes, which MLX doesn't use"] = contents.leftovers
        self.tensors = list(self._arrange(self._kept_weights()))
        self.tensors.sort(key=lambda tensor: (tensor.layer or 0, tensor.name))
        self._refuse_incomplete()
        self.is_encoded = any(tensor.is_encoded for tensor in self.tensors)
        self.float_types = FloatTypes(self.tensors, source.config["model_type"])

    @property
    def dtype(self) -> str:
        """The one 16-bit type of this release's builds."""
        return self.float_types.dtype

    @property
    def has_own_head(self) -> bool:
        """Whether a stored head is used although the config may say that it is tied."""
        return self.stored_pair is not None and not self.stored_pair.look_alike

    @property
    def tied(self) -> bool:
        nested = self.source.config.get("text_config")
        settings = nested if isinstance(nested, dict) else self.source.config
        return settings.get(TIE_KEY) is True and not self.has_own_head

    @property
    def runtime(self) -> str:
        """The one that its builds are made for."""
        return self.family.runtimes[0]

    def fused_with(self, tensor: ModelTensor) -> list[ModelTensor]:
        """The matrices that the runtime holds in one module with this one, itself included."""
        return self._by_fused_path.get(self.family.fused_path(tensor.path), [tensor])

    @cached_property
    def _by_fused_path(self) -> dict[str, list[ModelTensor]]:
        groups = defaultdict(list)
        for tensor in self.tensors:
            if tensor.is_matrix:
                groups[self.family.fused_path(tensor.path)].append(tensor)
        return groups

    def is_mtp(self, name: str) -> bool:
        """Whether it belongs to a multi-token prediction layer."""
        layer = layer_of(name)
        if layer is not None and self._depth and layer >= self._depth:
            return True
        return "mtp" in name and bool(_MTP.search(name))

    def split(self, tensor: ModelTensor) -> list[ModelTensor]:
        """MLA's kv_b_proj as the two per-head stacks that the runtime would otherwise round a second time."""
        if not (self.family.split_latent and tensor.name.endswith(_LATENT)):
            return [tensor]
        heads = self.source.setting("num_attention_heads") or 0
        key_rows = self.source.setting("qk_nope_head_dim") or 0
        value_rows = self.source.setting("v_head_dim") or 0
        head_rows = key_rows + value_rows
        whole = tensor.parts[0]
        if not (key_rows and value_rows) or tensor.shape[:-1] != (heads * head_rows,):
            raise OrcaError(f"{whole.weight.stored} {list(tensor.shape)} doesn't fit the head sizes in config.json")
        keys = []
        values = []
        for start in range(0, tensor.shape[0], head_rows):
            keys.append(whole.cut(start, start + key_rows)._replace(transposed=True))
            values.append(whole.cut(start + key_rows, start + head_rows))
        prefix = tensor.name.removesuffix(_LATENT)
        key_suffix, value_suffix = LATENT_HALVES
        return [self._stack(prefix + key_suffix, keys), self._stack(prefix + value_suffix, values)]

    def _try_users_patterns(self) -> None:
        if self.family.built_in or self.family == Family():
            return
        if fault := find_fault(self.family, list(self.source.tensors), MAX_NAME_LENGTH):
            raise OrcaError(f"the family file: {fault}")

    def _kept_weights(self) -> dict[str, Weight]:
        """By their names after the family's renaming."""
        kept: dict[str, Weight] = {}
        for name, weight in self.weights.items():
            if reason := self._reason_to_drop(name):
                self.dropped[reason].append(name)
                continue
            new_name = self.family.renamed(name)
            if new_name in kept:
                raise OrcaError(f"the family's rename rules give two tensors the name {new_name}")
            kept[new_name] = weight
        return kept

    def _reason_to_drop(self, name: str) -> str | None:
        if not self.family.keep_mtp and self.is_mtp(name):
            return "multi-token prediction layers, which the runtime doesn't load"
        if name.endswith("rotary_emb.inv_freq"):
            return "rotary tables, which the runtime computes"
        if self.stored_pair and name == self.stored_pair.head.name and self.tied:
            return "a head that is tied to the embedding"
        if matches(self.family.drop, name):
            return "dropped by the family's rules"
        return None

    def _arrange(self, weights: dict[str, Weight]) -> Iterator[ModelTensor]:
        experts = ExpertCollector(self.source.expert_count)
        for name, weight in weights.items():
            if not experts.take(name, weight):
                yield self._single(name, weight)
        for stack in experts.stacks():
            name = self.family.stacked_name(stack.block, stack.projection, stack.leaf)
            yield self._stack(name, stack.parts)

    def _single(self, name: str, weight: Weight) -> ModelTensor:
        shape = weight.shape
        if matches(self.family.channels_last, name):
            if len(shape) != 3 or shape[1] != 1:
                raise OrcaError(f"{weight.stored} {list(shape)} is not a depthwise convolution")
            shape = (shape[0], shape[2], 1)
        path = self.family.module_path(name)
        matrix_by_matrix = weight.scales or role_of(path) == "routed"
        parts = Slab.matrices(weight) if matrix_by_matrix else [Slab.whole(weight)]
        return ModelTensor(name, path, shape, tuple(parts), add_one=matches(self.family.add_one, name))

    def _stack(self, name: str, parts: list[Slab]) -> ModelTensor:
        first = parts[0]
        shape_of_each = first.shape if len(first.weight.shape) > 1 else first.weight.shape
        return ModelTensor(name, self.family.module_path(name), (len(parts), *shape_of_each), tuple(parts))

    def _refuse_incomplete(self) -> None:
        if len({tensor.name for tensor in self.tensors}) < len(self.tensors):
            raise OrcaError(f"{self.source.store.name} holds the same experts in two layouts")
        present = {tensor.layer for tensor in self.tensors} - {None}
        if not present:
            return
        for layer in range(self._depth or 0):
            if layer not in present:
                raise OrcaError(f"layer {layer} of {self._depth} is missing: no shard has any of its tensors")

"""Arranging a release's weights as the tensors that MLX expects."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ..errors import OrcaError, some
from ..families import Family
from ..formats import FLOATS
from ..source.checkpoint import Checkpoint
from ..source.encodings import Weight, read_weights
from ..source.slabs import Slab
from .roles import LAYER, PROJECTIONS, Projection, Role, layer_of, role_of

EXPERT = re.compile(r"(.+)\.experts\.(\d{1,9})\.(\w+)\.(\w+)")
_STACKED = re.compile(r"(.+)\.experts\.(gate_up_proj|gate_proj|up_proj|down_proj)(?:\.weight)?")
_LATENT_HALVES = (".embed_q.weight", ".unembed_out.weight")
_MTP = re.compile(r"(^|\.)mtp(_layers)?\.")


@dataclass(frozen=True, eq=False)
class Tensor:
    """An output tensor before any rounding. Its rows are those of `parts`, in order."""

    name: str
    path: str
    shape: tuple[int, ...]
    parts: tuple[Slab, ...]
    add_one: bool = False

    @cached_property
    def role(self) -> Role:
        return role_of(self.path)

    @cached_property
    def layer(self) -> int | None:
        return layer_of(self.path)

    @property
    def projection(self) -> Projection | None:
        in_mlp = self.role in ("routed", "shared", "dense")
        return PROJECTIONS.get(self.path.rpartition(".")[2]) if in_mlp else None

    @property
    def unit(self) -> str:
        """The finest role that never separates fused siblings. Reports and searches work in these."""
        return self.role + {None: "", "down": ".down"}.get(self.projection, ".gate_up")

    @cached_property
    def fp8(self) -> bool:
        return any(part.weight.scale for part in self.parts)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part.weight.stored.name for part in self.parts))

    @property
    def dtype(self) -> str:
        """What it is stored as if it stays float."""
        return "BF16" if self.fp8 else self.parts[0].weight.stored.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        stacked = len(self.shape) == 3 and (self.role == "routed" or self.name.endswith(_LATENT_HALVES))
        return self.name.endswith(".weight") and self.dtype in FLOATS and (len(self.shape) == 2 or stacked)

    def placed_parts(self) -> Iterator[tuple[int, Slab]]:
        """Each part with its first row."""
        row = 0
        for part in self.parts:
            yield row, part
            row += part.shape[0]


class Layout:
    """A release's output tensors, and what is dropped, by reason."""

    def __init__(self, source: Checkpoint, family: Family) -> None:
        self.source, self.family = source, family
        self.depth = source.setting("num_layers", "num_hidden_layers")
        self.weights, unused = read_weights(source, family.per_head_kv_scales)
        self.dropped: dict[str, list[str]] = defaultdict(list)
        if unused:
            self.dropped["activation and KV scales, which MLX doesn't use"] = unused
        kept: dict[str, Weight] = {}
        for name, weight in self.weights.items():
            if reason := self._reason_to_drop(name):
                self.dropped[reason].append(name)
            elif kept.setdefault(family.renamed(name), weight) is not weight:
                raise OrcaError(f"the family's rename rules give two tensors the name {family.renamed(name)}")
        self.tensors = sorted(self._arrange(kept), key=lambda tensor: (tensor.layer or 0, tensor.name))
        if len({tensor.name for tensor in self.tensors}) < len(self.tensors):
            raise OrcaError(f"{source.store.name} holds the same experts in two layouts")
        present = {tensor.layer for tensor in self.tensors} - {None}
        absent = next(n for n in range(len(present) + 1) if n not in present)
        if present and absent < (self.depth or 0):
            raise OrcaError(f"layer {absent} of {self.depth} is missing: no shard has any of its tensors")
        self.fp8 = any(tensor.fp8 for tensor in self.tensors)

    @property
    def tied(self) -> bool:
        nested = self.source.config.get("text_config")
        return (nested if isinstance(nested, dict) else self.source.config).get("tie_word_embeddings") is True

    def is_mtp(self, name: str) -> bool:
        layer = LAYER.search(name)
        past_the_end = layer and self.depth and int(layer[1]) >= self.depth
        return bool(past_the_end or ("mtp" in name and _MTP.search(name)))

    def split(self, tensor: Tensor) -> list[Tensor]:
        """MLA's kv_b_proj as the two per-head matrices that the runtime would otherwise round a second time."""
        if not (self.family.split_latent and tensor.name.endswith(".kv_b_proj.weight")):
            return [tensor]
        heads, key, value = (
            self.source.setting(n) or 0 for n in ("num_attention_heads", "qk_nope_head_dim", "v_head_dim")
        )
        whole = tensor.parts[0]
        if not key * value or tensor.shape[:-1] != (heads * (key + value),):
            raise OrcaError(f"{whole.weight.stored} {list(tensor.shape)} doesn't fit the head sizes in config.json")
        starts = range(0, tensor.shape[0], key + value)
        keys = [whole.cut(start, start + key)._replace(transposed=True) for start in starts]
        values = [whole.cut(start + key, start + key + value) for start in starts]
        prefix = tensor.name.removesuffix(".kv_b_proj.weight")
        return [self._stack(prefix + half, parts) for half, parts in zip(_LATENT_HALVES, (keys, values))]

    def _reason_to_drop(self, name: str) -> str | None:
        if not self.family.keep_mtp and self.is_mtp(name):
            return "multi-token prediction layers, which the runtime doesn't load"
        if name.endswith("rotary_emb.inv_freq"):
            return "rotary tables, which the runtime computes"
        if name.endswith("lm_head.weight") and self.tied:
            return "a head that is tied to the embedding"
        if self.family.drop and re.search(self.family.drop, name):
            return "dropped by the family's rules"
        return None

    def _arrange(self, weights: dict[str, Weight]) -> Iterator[Tensor]:
        experts: dict[tuple[str, str, str], dict[int, Weight]] = defaultdict(dict)
        stacks: dict[str, dict[str, Weight]] = defaultdict(dict)
        for name, weight in weights.items():
            if match := EXPERT.fullmatch(name):
                experts[match[1], match[3], match[4]][int(match[2])] = weight
            elif (match := _STACKED.fullmatch(name)) and len(weight.stored.shape) == 3:
                stacks[match[1]][match[2]] = weight
            else:
                yield self._plain(name, weight)
        for (block, projection, leaf), found in experts.items():
            parts = self._in_expert_order(f"{block}.experts.{{}}.{projection}.{leaf}", found)
            yield from self._switch(block, projection, leaf, parts)
        for block, stacked in stacks.items():
            transposed = _is_transposed(stacked)
            for projection, weight in stacked.items():
                parts = [part._replace(transposed=transposed) for part in Slab.matrices(weight)]
                yield from self._switch(block, projection, "weight", parts)

    def _plain(self, name: str, weight: Weight) -> Tensor:
        shape, family = weight.stored.shape, self.family
        if family.channels_last and re.search(family.channels_last, name):
            if len(shape) != 3 or shape[1] != 1:
                raise OrcaError(f"{weight.stored} {list(shape)} is not a depthwise convolution")
            shape = (shape[0], shape[2], 1)
        path = family.module_path(name)
        parts = Slab.matrices(weight) if weight.scale or role_of(path) == "routed" else [Slab.whole(weight)]
        add_one = bool(family.add_one and re.search(family.add_one, name))
        return Tensor(name, path, shape, tuple(parts) or (Slab.whole(weight),), add_one)

    def _in_expert_order(self, template: str, found: dict[int, Weight]) -> list[Slab]:
        declared = self.source.setting("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
        first = found[min(found)].stored
        missing = next(n for n in range(len(found) + 1) if n not in found)
        if missing < max(declared or 0, max(found) + 1):
            raise OrcaError(
                f"expert {missing} is missing: no shard has {template.format(missing)} ({first.file} has its siblings)"
            )
        fp8 = any(weight.scale for weight in found.values())
        for weight in found.values():
            if (
                weight.stored.shape != first.shape
                or len(first.shape) > 2
                or not (fp8 or weight.stored.dtype == first.dtype)
            ):
                raise OrcaError(f"{weight.stored} {list(weight.stored.shape)} can't be stacked with {first.name}")
        return [Slab.whole(found[n]) for n in range(len(found))]

    def _switch(self, block: str, projection: str, leaf: str, parts: list[Slab]) -> Iterator[Tensor]:
        if projection != "gate_up_proj":
            yield self._stack(self.family.stacked_name(block, projection, leaf), parts)
            return
        half, odd = divmod(parts[0].shape[0], 2)
        if odd:
            raise OrcaError(f"{parts[0].weight.stored} can't be halved into gate and up")
        for name, start in (("gate_proj", 0), ("up_proj", half)):
            yield self._stack(
                self.family.stacked_name(block, name, leaf), [part.cut(start, start + half) for part in parts]
            )

    def _stack(self, name: str, parts: list[Slab]) -> Tensor:
        each = parts[0].shape if len(parts[0].weight.stored.shape) > 1 else parts[0].weight.stored.shape
        return Tensor(name, self.family.module_path(name), (len(parts), *each), tuple(parts))


def _is_transposed(stacked: dict[str, Weight]) -> bool:
    """Fused experts are [2I, H] with [H, I], or both the other way round. No pair of shapes fits both."""
    if "gate_up_proj" not in stacked:
        return False
    fused = stacked["gate_up_proj"].stored
    experts, rows, columns = fused.shape
    down = stacked["down_proj"].stored.shape if "down_proj" in stacked else ()
    if not experts or down not in ((experts, columns, rows // 2), (experts, columns // 2, rows)):
        raise OrcaError(f"{fused} {list(fused.shape)} has no matching down_proj, found {some(down) or 'none'}")
    return down != (experts, columns, rows // 2)

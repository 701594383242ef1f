"""The plan: what happens to every tensor, and the shard and offset that it goes to."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..artifact.manifest import RuntimeRecord
from ..artifact.naming import width_name
from ..formats.safetensors import Shard, Stored, TensorSpec
from ..rounding.methods import Quantize, Rounding
from ..source.checkpoint import SINGLE_SHARD
from .cache import Cache
from .entries import Entry
from .layout import Layout
from .overrides import quantization_section
from .policy import Policy
from .selection import Selection
from .tensors import ModelTensor

SHARD_BYTES = 5 << 30
# A smaller build is cut finer, because only one thread at a time can write to a file.
_WANTED_SHARDS = 16
_SMALLEST_SHARD = 1 << 30


@dataclass(frozen=True, eq=False)
class Build:
    """One build as planned. Its files, shapes and offsets all follow from its entries."""

    layout: Layout
    policy: Policy
    bits: int  # The base width.
    entries: tuple[Entry, ...]
    target: str | None = None  # Its name, if it was made for a Mac or a size.

    @classmethod
    def at(cls, selection: Selection, bits: int, rounding: Rounding) -> Build:
        return cls(selection.layout, selection.policy, bits, selection.entries(bits, rounding))

    @property
    def name(self) -> str:
        return self.target or width_name(self.bits)

    @property
    def rounding(self) -> Rounding:
        """The costliest that any entry has. Asking for it gives this build again."""
        used = {entry.action.rounding for entry in self.entries if isinstance(entry.action, Quantize)}
        return Rounding.costliest(used)

    def calibrating(self, tensors: Collection[ModelTensor]) -> Build:
        """The same build, with calibrated rounding for those of these tensors that it rounds to a grid."""
        entries = []
        for entry in self.entries:
            if entry.tensor in tensors and isinstance(entry.action, Quantize) and entry.action.quant.is_affine:
                entry = entry._replace(action=entry.action._replace(rounding=Rounding.CALIBRATED))
            entries.append(entry)
        return replace(self, entries=tuple(entries))

    @cached_property
    def tensor_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @cached_property
    def loaded(self) -> list[Entry]:
        """What the runtime holds in memory."""
        return [entry for entry in self.entries if not self.layout.is_mtp(entry.tensor.name)]

    @cached_property
    def loaded_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.loaded)

    @cached_property
    def quantization(self) -> dict[str, Any]:
        return quantization_section(self.layout, self.policy.default(self.bits), self.entries)

    @cached_property
    def config(self) -> dict[str, Any]:
        quantization = {"quantization": self.quantization, "quantization_config": self.quantization}
        return self.layout.inventory.build_config(self.layout.choices.dtype) | quantization

    @cached_property
    def shards(self) -> list[Shard]:
        contents: list[list[TensorSpec]] = [[]]
        filled = 0
        modules = {entry.tensor.stored_name: entry.specs for entry in self.entries}
        total = sum(spec.nbytes for specs in modules.values() for spec in specs)
        limit = min(SHARD_BYTES, max(total // _WANTED_SHARDS, _SMALLEST_SHARD))
        for specs in modules.values():
            nbytes = sum(spec.nbytes for spec in specs)
            if filled and filled + nbytes > limit:
                contents.append([])
                filled = 0
            contents[-1] += specs
            filled += nbytes
        # Some loaders skip `sanitize` for files tagged mlx, and a build that rules arranged relies on it.
        tag = "mlx" if self.layout.trace else "pt"
        if len(contents) == 1:
            return [Shard.lay_out(SINGLE_SHARD, contents[0], tag)]
        shards = []
        for number, specs in enumerate(contents, 1):
            shards.append(Shard.lay_out(f"model-{number:05}-of-{len(contents):05}.safetensors", specs, tag))
        return shards

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        tensors = {}
        for shard in self.shards:
            for tensor in shard.tensors:
                tensors[tensor.name] = tensor
        return tensors

    @property
    def index(self) -> dict[str, Any]:
        parameters = sum(entry.tensor.size for entry in self.entries)
        return {
            "metadata": {"total_size": self.tensor_bytes, "total_parameters": parameters},
            "weight_map": {name: self.tensors[name].file for name in sorted(self.tensors)},
        }

    def stored(self, entry: Entry) -> tuple[Stored, ...]:
        return tuple(self.tensors[spec.name] for spec in entry.specs)


@dataclass(frozen=True, eq=False)
class Plan:
    """Builds of one release. All are written from one read of it."""

    layout: Layout
    builds: tuple[Build, ...]
    policy: Policy  # As it was given or chosen. A sized build has its own, made from this.
    rooms: dict[str, int]  # For each sized build, by name: the bytes that it could have loaded.
    side_files: dict[str, bytes]
    license: dict[str, str]  # The fields of the source's card.
    cache: Cache
    notes: tuple[str, ...]
    # Reasons why the builds may not run, or be poor. They are shown again when a conversion ends.
    warnings: tuple[str, ...]
    alternatives: tuple[Build, ...] = ()  # For comparison only: what another policy would give.
    runtime: str | None = None  # The one that was seen to load the builds.
    checked: tuple[RuntimeRecord, ...] = ()

    def calibrating(self, tensors: Collection[ModelTensor]) -> Plan:
        return replace(self, builds=tuple(build.calibrating(tensors) for build in self.builds))

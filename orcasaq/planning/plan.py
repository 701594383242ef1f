"""The plan: every output tensor's name, dtype, shape, shard and offset, from headers alone."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..formats import Packed, Width, scale_dtype
from ..source.headers import Stored, lay_out
from .layout import Layout
from .policy import Policy
from .widths import Entry, Selection

SHARD_BYTES = 5 << 30


class Shard(NamedTuple):
    file: str
    header: bytes
    tensors: list[Stored]

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors)

    def create(self, folder: Path) -> None:
        """The header, then a hole for the tensors."""
        with (folder / self.file).open("wb") as file:
            file.write(self.header)
            file.truncate(self.size)


@dataclass(frozen=True, eq=False)
class Build:
    layout: Layout
    policy: Policy
    bits: int
    entries: tuple[Entry, ...]

    @classmethod
    def at(cls, selection: Selection, bits: int) -> "Build":
        return cls(selection.layout, selection.policy, bits, selection.entries(bits))

    @cached_property
    def tensor_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    @cached_property
    def quantization(self) -> dict[str, Any]:
        default = self.policy.default(self.bits)
        overrides = {
            path: _settings(width)
            for tensor, width, _ in self.entries
            if width and width != default
            for path in (tensor.path, self.layout.family.fused_path(tensor.path))
        }
        return _settings(default) | overrides

    @cached_property
    def config(self) -> dict[str, Any]:
        # _name_or_path is often a private path, and builds get published.
        family, config = (
            self.layout.family,
            without_keys(self.layout.source.config, "quantization_config", "_name_or_path"),
        )
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        text |= {key: text[alias] for key, alias in family.setting_aliases.items() if key not in text and alias in text}
        text |= _rope_settings(text.get("rope_parameters")) | text
        config["model_type"] = family.runtime_model_type or config["model_type"]
        return config | {"quantization": self.quantization, "quantization_config": self.quantization}

    @cached_property
    def shards(self) -> list[Shard]:
        groups: list[list[Entry]] = [[]]
        filled = 0
        for entry in self.entries:
            if filled and filled + entry.nbytes > SHARD_BYTES:
                groups.append([])
                filled = 0
            groups[-1].append(entry)
            filled += entry.nbytes
        count = len(groups)
        files = [
            f"model-{n + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors" for n in range(count)
        ]
        return [
            Shard(file, *lay_out(file, [output for entry in group for output in _outputs(entry)]))
            for file, group in zip(files, groups)
        ]

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        return {tensor.name: tensor for shard in self.shards for tensor in shard.tensors}

    @property
    def index(self) -> dict[str, Any]:
        files = {name: self.tensors[name].file for name in sorted(self.tensors)}
        parameters = sum(entry.tensor.size for entry in self.entries)
        return {
            "metadata": {"total_size": self.tensor_bytes, "total_parameters": parameters},
            "weight_map": files,
        }

    def stored(self, entry: Entry) -> tuple[Stored, ...]:
        return tuple(self.tensors[name] for name, _, _ in _outputs(entry))


@dataclass(frozen=True, eq=False)
class Plan:
    """Builds of one release. Their entries list the same tensors in the same order."""

    layout: Layout
    builds: tuple[Build, ...]
    side_files: dict[str, bytes]
    notes: tuple[str, ...]
    runtime: str


def _rope_settings(parameters: Any) -> dict[str, Any]:
    """transformers 5 saves only rope_parameters. mlx-lm reads these older keys, or silently takes its defaults."""
    if not isinstance(parameters, dict) or "rope_theta" not in parameters:
        return {}
    settings = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    if kind != "default":
        return settings | {"rope_scaling": parameters | {"type": kind}}
    return settings if "mrope_section" in parameters else settings | {"rope_scaling": None}


def _settings(width: Width) -> dict[str, Any]:
    return {"group_size": width.group_size, "bits": width.bits}


def without_keys(section: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {
        key: without_keys(value, *keys) if isinstance(value, dict) else value
        for key, value in section.items()
        if key not in keys
    }


def _outputs(entry: Entry) -> list[tuple[str, str, tuple[int, ...]]]:
    tensor, width, _ = entry
    if width is None:
        return [(tensor.name, tensor.dtype, tensor.shape)]
    *stack, columns = tensor.shape
    weight, scales, biases = (tensor.name.removesuffix("weight") + field for field in Packed._fields)
    grid = (scale_dtype(tensor.dtype), (*stack, columns // width.group_size))
    return [(weight, "U32", (*stack, columns * width.bits // 32)), (scales, *grid), (biases, *grid)]

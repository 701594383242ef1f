"""Reading any MLX build in terms of its source's tensors."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..documents import parse_json, validate
from ..errors import OrcaError
from ..formats.quant import GLOBAL_DIVISOR, GLOBAL_LARGEST, GLOBAL_MULTIPLIER, Quant
from ..formats.safetensors import Stored
from ..planning.experts import ONE_EXPERT
from ..planning.families.family import RUNTIMES, Family, find_family
from ..planning.inventory import Choices, Inventory
from ..planning.layout import Layout
from ..planning.tensors import ModelTensor
from ..planning.tracing import trace
from ..planning.tracing.tracer import find_layout
from ..source.checkpoint import Checkpoint, open_checkpoint
from ..source.store import read_whole
from .manifest import MANIFEST, Manifest, parse_manifest, read_manifest, refuse_newer_format
from .naming import module_key
from .rows import BuiltRows

_GLOBAL_SCALES = (GLOBAL_DIVISOR, GLOBAL_MULTIPLIER, GLOBAL_LARGEST)
_COMPANIONS = tuple(f".{name}" for name in ("scales", "biases", *_GLOBAL_SCALES))


def family_of(manifest: Manifest | None, model_type: str) -> Family:
    """The one that a build was made with."""
    if manifest and manifest.family is not None:
        return validate(manifest.family, Family, f"{MANIFEST}: family")
    return find_family(model_type)


class BuildReader:
    """A finished build, ours or another tool's. It finds each of a layout's tensors there, and decodes it."""

    def __init__(self, build: str | Path) -> None:
        self.checkpoint = open_checkpoint(build)
        self.folder = self.checkpoint.store.folder
        self.manifest = self._read_manifest()
        self.family = family_of(self.manifest, self.checkpoint.config["model_type"])
        self._trace = self._read_trace()
        quantization = self.checkpoint.config.get("quantization")
        if not isinstance(quantization, dict) or not {"bits", "group_size"} <= quantization.keys():
            raise OrcaError(
                f"{build} is not an MLX build: its config.json has no quantization with bits and group_size"
            )
        self._default = Quant.from_config(quantization)
        self.overrides: dict[str, dict[str, Any] | bool] = {}
        for path, value in quantization.items():
            if isinstance(value, dict | bool):
                self.overrides[module_key(path)] = value
        # By module key: one tensor, or one for each expert by number where a tool left them unstacked.
        self.modules: dict[str, dict[int, Stored]] = defaultdict(dict)
        for name, stored in self.checkpoint.tensors.items():
            if not self._is_companion(name):
                key, number = self._key_of(name)
                self.modules[key][number] = stored

    @property
    def tensor_bytes(self) -> int:
        return self.checkpoint.nbytes

    def open_source(self, source: str | Path, revision: str | None) -> Checkpoint:
        return open_checkpoint(source, revision or self.revision_of(source))

    def revision_of(self, source: str | Path) -> str | None:
        """A Hub id means the revision that the build was made from."""
        if self.manifest and self.manifest.source.name == source and not Path(source).exists():
            return self.manifest.source.revision
        return None

    def arrange(self, source: Checkpoint) -> Layout:
        """The source, as it was arranged for this build."""
        if self.manifest is None:
            return self._likeliest_layout(source)
        choices = Choices(self.manifest.dtype, self.manifest.mtp)
        try:
            return Layout(Inventory(source, self.family, choices), self._trace)
        except KeyError, trace.Untraceable:
            name = self.folder or self.checkpoint.store.name
            raise OrcaError(f"{name} was not made from this source, whose tensors are different ones") from None

    def _likeliest_layout(self, source: Checkpoint) -> Layout:
        """Another tool saves a model as a runtime holds it, and that needn't be the runtime that we would build for."""
        usual = find_layout(source, self.family)
        if self._holds_all_of(usual):
            return usual
        for runtime in RUNTIMES:
            with suppress(OrcaError):
                layout = find_layout(source, self.family.model_copy(update={"trace": "always", "runtimes": (runtime,)}))
                if self._holds_all_of(layout):
                    return layout
        return usual

    def _holds_all_of(self, layout: Layout) -> bool:
        for tensor in layout.tensors:
            is_needed = tensor.role != "vision" and not layout.is_mtp(tensor.name) and layout.split(tensor)
            if is_needed and not self.counterparts(layout, tensor):
                return False
        return True

    def fused_key(self, key: str) -> str:
        """That of the module that the runtime joins this one into as it loads the build."""
        return key if self._trace else self.family.fused_path(key)

    def declared_quant(self, key: str) -> Quant:
        """What config.json says that a module holds, if it is packed."""
        override = self.overrides.get(key)
        return Quant.from_config(override) if isinstance(override, dict) else self._default

    def companion(self, stored: Stored, field: str) -> Stored | None:
        return self.checkpoint.tensors.get(f"{stored.name.removesuffix('.weight')}.{field}")

    def counterparts(self, layout: Layout, tensor: ModelTensor) -> list[ModelTensor]:
        """The tensor as this build holds it: whole, split, or not at all."""
        for forms in (layout.split(tensor), [tensor]):
            if forms and all(map(self._held, forms)):
                return forms
        return []

    def quant(self, tensor: ModelTensor) -> Quant | None:
        if not self.companion(self._first(tensor), "scales"):
            return None
        quant = self.declared_quant(self._key_of(self._first(tensor).name)[0])
        if not quant.is_supported:
            raise OrcaError(
                f"{tensor.path} is {quant.mode} with {quant.bits} bits in groups of {quant.group_size}, "
                "which OrcaSAQ can't decode"
            )
        return quant

    def dtype(self, tensor: ModelTensor) -> str:
        """That of its scales if it is packed, and else its own."""
        stored = self._first(tensor)
        return (self.companion(stored, "scales") or stored).dtype

    def rows(self, tensor: ModelTensor) -> Iterator[BuiltRows]:
        """Where the build holds each of the tensor's parts."""
        held = self._held(tensor)
        quant = self.quant(tensor)
        if len(held) == 1:
            whole = self._fields(self._first(tensor), self._shape(tensor), quant)
        elif set(held) != set(range(len(tensor.parts))):
            raise OrcaError(
                f"{tensor.path} has {len(held)} experts in the build, and {len(tensor.parts)} in the source"
            )
        if tensor.home and not self._is_joined(tensor):
            tensor = replace(tensor, home=None)
        for number, (first_row, part) in enumerate(tensor.contents()):
            if len(held) == 1:
                fields = whole
            else:
                fields = self._fields(held[number], tensor.shape[1:], quant)
                first_row = 0
            global_scales = [self.companion(fields[0], name) for name in _GLOBAL_SCALES] if quant else []
            global_scale = next(filter(None, global_scales), None)
            yield BuiltRows(part, first_row, tuple(fields), quant, global_scale, tensor.add_one)

    def _read_manifest(self) -> Manifest | None:
        if self.folder:
            return read_manifest(self.folder)
        store = self.checkpoint.store
        if MANIFEST not in store.files:
            return None
        return parse_manifest(read_whole(store, MANIFEST), f"{store.name}/{MANIFEST}")

    def _read_trace(self) -> trace.Trace | None:
        if not self.manifest or trace.LAYOUT not in self.manifest.files:
            return None
        origin = Path(self.folder or self.checkpoint.store.name, trace.LAYOUT)
        if trace.LAYOUT not in self.checkpoint.store.files:
            raise OrcaError(f"{origin} is missing")
        document = parse_json(read_whole(self.checkpoint.store, trace.LAYOUT), origin)
        refuse_newer_format(document, trace.FORMAT, origin)
        return validate(document, trace.Trace, str(origin))

    def _is_companion(self, name: str) -> bool:
        """Some models have a `global_scale` of their own, in a module that isn't packed."""
        module = name.rpartition(".")[0]
        return name.endswith(_COMPANIONS) and f"{module}.scales" in self.checkpoint.tensors

    def _key_of(self, name: str) -> tuple[str, int]:
        """A stored tensor's module, and which of its experts it is."""
        if self._trace:
            return module_key(name.removesuffix(".weight")), 0
        number = 0
        if expert := ONE_EXPERT.fullmatch(name):
            number = int(expert["number"])
            name = self.family.stacked_name(*expert.group("block", "projection", "leaf"))
        return module_key(self.family.module_path(name)), number

    def _held(self, tensor: ModelTensor) -> dict[int, Stored]:
        """In the matrix that it shares with its siblings, if the build has that, and else under its own path."""
        path = tensor.stored_name.removesuffix(".weight") if self._is_joined(tensor) else tensor.path
        return self.modules.get(module_key(path), {})

    def _is_joined(self, tensor: ModelTensor) -> bool:
        return tensor.home is not None and module_key(tensor.home.name.removesuffix(".weight")) in self.modules

    def _shape(self, tensor: ModelTensor) -> tuple[int, ...]:
        return tensor.stored_shape if self._is_joined(tensor) else tensor.shape

    def _first(self, tensor: ModelTensor) -> Stored:
        return next(iter(self._held(tensor).values()))

    def _fields(self, stored: Stored, shape: tuple[int, ...], quant: Quant | None) -> list[Stored]:
        """The tensors that hold a matrix of this shape: `stored`, and its scales and biases if it is packed."""
        wanted = {stored.name: shape}
        if quant:
            wanted = {spec.name: spec.shape for spec in quant.tensors(stored.name, shape, stored.dtype)}
        fields = []
        for name, its_shape in wanted.items():
            found = self.checkpoint.tensors.get(name)
            if found is None:
                raise OrcaError(f"{stored} is packed, but the build lacks {name}")
            if found.shape != its_shape:
                raise OrcaError(
                    f"{found} is {list(found.shape)}, but the source and config.json call for {list(its_shape)}"
                )
            fields.append(found)
        return fields

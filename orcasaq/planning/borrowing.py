"""The policy of an existing build, ours or another tool's: from its manifest, or else from its config.json."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from ..artifact.manifest import MANIFEST, parse_manifest
from ..artifact.naming import CONFIG, REPLACED, module_key
from ..documents import parse_json, validate
from ..errors import OrcaError, some
from ..formats.dtypes import DTYPE_NAMES
from ..formats.quant import Quant
from ..source.checkpoint import HUB_ID, INDEX, SINGLE_SHARD, open_store
from ..source.headers import MAX_HEADER_BYTES, read_header
from ..source.store import Store, read_whole
from .experts import ONE_EXPERT
from .families.family import matches
from .layout import Layout
from .pinning import index_of, quant_settings, rules_for
from .policy import ChosenPolicy, Policy, Rule, built_in_policies
from .roles import LINEAR_ROLES, layer_of
from .tensors import ModelTensor

_POLICY_SUFFIXES = (".yaml", ".yml")
_PACKED_BY_MLX_TOOLS = (*LINEAR_ROLES, "embedding", "head")


def names_a_build(policy: object) -> bool:
    """Whether this is a folder, a Hub id or a config.json, rather than a policy."""
    if not isinstance(policy, str | Path) or policy in built_in_policies():
        return False
    path = Path(policy).expanduser()
    if path.is_dir() or (path.name in (CONFIG, MANIFEST) and (path.parent / REPLACED).is_dir()):
        return True
    if path.exists():
        return path.suffix == ".json" and not _read_json(path).keys() <= Policy.model_fields.keys()
    return isinstance(policy, str) and bool(HUB_ID.fullmatch(policy)) and path.suffix not in _POLICY_SUFFIXES


def borrow_policy(build: str | Path, layout: Layout) -> ChosenPolicy:
    path = Path(build).expanduser()
    if path.is_file() and path.name not in (CONFIG, MANIFEST):
        return _from_config(_read_json(path), None, layout, build)
    folder = path.parent if path.name in (CONFIG, MANIFEST) else path
    if (folder / REPLACED).is_dir():  # This very command is replacing it.
        build = folder / REPLACED
    elif path.is_file():
        build = folder
    store = open_store(build, None)
    if MANIFEST in store.files:
        manifest = parse_manifest(read_whole(store, MANIFEST), f"{store.name}/{MANIFEST}")
        policy = validate(manifest.policy, Policy, f"{store.name}/{MANIFEST}: policy")
        notes = [f"That build was made with --dtype {DTYPE_NAMES[manifest.dtype]}."] if manifest.dtype else []
        return ChosenPolicy(policy, manifest.bits, tuple(notes))
    if CONFIG not in store.files:
        raise OrcaError(f"policy {build} has no {CONFIG}: give one build, not a folder of them")
    config = parse_json(read_whole(store, CONFIG, MAX_HEADER_BYTES), f"{store.name}/{CONFIG}")
    return _from_config(config, _packed_modules(store, layout), layout, build)


def _read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise OrcaError(f"{path} is over the limit of {MAX_HEADER_BYTES:,} bytes")
    return parse_json(path.read_bytes(), path)


def _packed_modules(store: Store, layout: Layout) -> set[str] | None:
    """None if the build's tensors aren't listed anywhere."""
    if INDEX in store.files:
        index = parse_json(read_whole(store, INDEX, MAX_HEADER_BYTES), f"{store.name}/{INDEX}", check_depth=False)
        names = list(index.get("weight_map") or ())
    elif SINGLE_SHARD in store.files:
        names = [tensor.name for tensor in read_header(store, SINGLE_SHARD)]
    else:
        return None
    return {_key(str(name).removesuffix(".scales"), layout) for name in names if str(name).endswith(".scales")}


def _key(path: str, layout: Layout) -> str:
    """One name for a module, whatever its prefix, and whether or not its experts are stacked."""
    name = f"{path}.weight"
    if expert := ONE_EXPERT.fullmatch(name):
        name = layout.family.stacked_name(*expert.group("block", "projection", "leaf"))
    return module_key(layout.family.module_path(name))


def _keys_of(tensor: ModelTensor, layout: Layout) -> list[str]:
    """What another tool may call it: joined with its siblings, alone, or as the release does."""
    paths = [layout.fused_path(tensor), tensor.path, tensor.sources[0].removesuffix(".weight")]
    return [_key(path, layout) for path in paths]


class _Recipe:
    """A config's `quantization`, and which modules are packed if that is known."""

    def __init__(self, config: dict[str, Any], packed: set[str] | None, layout: Layout, origin: object) -> None:
        section = config.get("quantization")
        if not isinstance(section, dict) or not {"bits", "group_size"} <= section.keys():
            raise OrcaError(f"policy {origin} is not an MLX build: it has no quantization with bits and group_size")
        self._layout = layout
        self._packed = packed
        self.default = _checked_quant(section, origin)
        self.overrides: dict[str, Quant | None] = {}
        for path, value in section.items():
            if isinstance(value, dict):
                self.overrides[_key(path, layout)] = _checked_quant(value, f"{origin}: {path}")
            elif isinstance(value, bool):
                self.overrides[_key(path, layout)] = self.default if value else None
        # mlx-lm and mlx-vlm always write the mode, and pack the whole text model. We leave out the affine mode.
        self._packs_everything = "mode" in section

    def quant_of(self, tensor: ModelTensor) -> Quant | None:
        keys = _keys_of(tensor, self._layout)
        if self._packed is not None and self._packed.isdisjoint(keys) and not self._is_left_out(tensor):
            return None
        for key in keys:
            if key in self.overrides:
                return self.overrides[key]
        if self._packed is not None and not self._is_left_out(tensor):
            return self.default
        is_usual = self._packs_everything and tensor.role in _PACKED_BY_MLX_TOOLS
        return self.default if is_usual or self._layout.is_marked(tensor) else None

    def _is_left_out(self, tensor: ModelTensor) -> bool:
        """Most tools drop MTP layers, which is no reason to keep ours in float."""
        return self._layout.is_mtp(tensor.name)


def _checked_quant(entry: dict[str, Any], origin: object) -> Quant:
    quant = Quant.from_config(entry)
    if type(quant.bits) is not int or type(quant.group_size) is not int or not quant.is_supported:
        raise OrcaError(
            f"policy {origin}: MLX has no {quant.mode} with {quant.bits} bits in groups of {quant.group_size}"
        )
    return quant


def _from_config(config: dict[str, Any], packed: set[str] | None, layout: Layout, origin: object) -> ChosenPolicy:
    recipe = _Recipe(config, packed, layout, origin)
    matrices = [tensor for tensor in layout.forms if tensor.is_matrix]
    notes = _check_same_model(recipe, packed or set(), matrices, layout, origin)
    default = recipe.default
    policy = Policy.model_validate(
        {
            "name": "borrowed",
            "description": "The widths of another build.",
            "base_bits": default.bits,
            **({"group_size": default.group_size} if default.is_affine else {"mode": default.mode}),
        }
    )
    by_quant = defaultdict(list)
    for tensor in matrices:
        quant = recipe.quant_of(tensor)
        cannot_be_packed = tensor.obstacle or matches(layout.family.keep_float, tensor.path)
        if not cannot_be_packed and quant != (default if layout.is_marked(tensor) else None):
            by_quant[quant].append(tensor)
    rules: list[Rule] = []
    index = index_of(layout)
    for quant, tensors in by_quant.items():
        settings = quant_settings(quant, policy) | {"include_float": True} if quant else {"keep_float": True}
        rules += rules_for(index, tensors, settings)
    if packed is None:
        notes.append("A config alone doesn't say which modules stay float. Give the build's folder or Hub id for that.")
    return ChosenPolicy(policy.model_copy(update={"rules": tuple(rules)}), notes=tuple(notes))


def _check_same_model(
    recipe: _Recipe, packed: set[str], matrices: list[ModelTensor], layout: Layout, origin: object
) -> list[str]:
    """Raises if the build is of another model. Returns a note on a few modules that only it has."""
    known = set()
    for tensor in matrices:
        known.update(_keys_of(tensor, layout))
    named = packed | {key for key, quant in recipe.overrides.items() if quant}
    named = {key for key in named if not layout.is_mtp(f"{key}.")}
    unknown = sorted(named - known)
    packed_layers = [layer_of(key) or 0 for key in packed]
    is_shallower = bool(packed_layers) and max(packed_layers) < layout.depth - 1
    if is_shallower or len(unknown) > len(named) / 4:
        cause = "has fewer layers" if is_shallower else f"has {some(unknown)}, which the source lacks"
        raise OrcaError(f"policy {origin} is a build of another model: it {cause}")
    return [f"The borrowed recipe has widths for modules that the source lacks: {some(unknown)}."] if unknown else []

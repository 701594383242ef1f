"""A folder or repository of safetensors shards: a release, or a build."""

import re
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from ..artifact.naming import CONFIG
from ..documents import digest, parse_json
from ..errors import OrcaError, some
from ..formats.safetensors import Span, Stored
from ..threads import map_in_order
from .folder import Folder
from .headers import MAX_HEADER_BYTES, read_header
from .store import CONNECTIONS, Store, read_whole

INDEX = "model.safetensors.index.json"
SINGLE_SHARD = "model.safetensors"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NUMBERED_SHARD = re.compile(r"(?P<stem>model.*-)(?P<number>\d+)(?P<ending>-of-(?P<count>\d{1,6})\.safetensors)")
_NUMBER = re.compile(r"\d+")
_SAMPLE_BYTES = 256


@dataclass(frozen=True)
class Checkpoint:
    """A config, and where each tensor lies. Opening one reads headers only."""

    store: Store
    config: dict[str, Any]
    tensors: dict[str, Stored]
    index: dict[str, str] | None

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, over the top-level ones."""
        nested = self.config.get("text_config")
        return self.config | nested if isinstance(nested, dict) else self.config

    def setting(self, *keys: str) -> int | None:
        """The first of these language-model settings that is a positive whole number."""
        settings = self.text_config
        for key in keys:
            value = settings.get(key)
            if type(value) is int and value > 0:
                return value
        return None

    @property
    def depth(self) -> int | None:
        return self.setting("num_layers", "num_hidden_layers")

    @property
    def expert_count(self) -> int | None:
        return self.setting("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")

    @property
    def active_experts(self) -> int | None:
        """For each token."""
        return self.setting(
            "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k"
        )

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @cached_property
    def outline(self) -> list[tuple[str, str, tuple[int, ...]]]:
        """Every name, dtype and shape, however the tensors are sharded."""
        return sorted((tensor.name, tensor.dtype, tensor.shape) for tensor in self.tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        """Tells most models apart at once. Only the checksum of a survey can show that two are the same.

        It covers the outline, and the first bytes of the first and last tensor of each kind.
        """
        first_of_kind: dict[str, Stored] = {}
        last_of_kind: dict[str, Stored] = {}
        for name in sorted(self.tensors):
            tensor = self.tensors[name]
            if 0 not in tensor.shape:
                kind = _NUMBER.sub("", name)
                first_of_kind.setdefault(kind, tensor)
                last_of_kind[kind] = tensor
        spans = []
        for tensor in sorted({*first_of_kind.values(), *last_of_kind.values()}):
            spans.append(Span(tensor.file, tensor.start, tensor.start + min(tensor.nbytes, _SAMPLE_BYTES)))
        samples = [data.hex() for data in self.read_all(spans)]
        return digest([self.outline, samples])

    @property
    def streamed_revision(self) -> str | None:
        """The commit, if every shard comes straight from the Hub. It fixes their bytes, as nothing local does."""
        if any(map(self.store.local_path, self.shards)):
            return None
        return self.store.revision

    def file_stamps(self) -> list[tuple[int, ...]]:
        """These change when a shard in the folder is written or replaced, even by `cp -p`."""
        if not self.store.folder:
            return []
        stamps: list[tuple[int, ...]] = []
        for shard in self.shards:
            status = (self.store.folder / shard).stat()
            stamps.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return stamps

    def read_all(self, spans: list[Span]) -> list[bytes]:
        """Many small spans, several requests at a time."""
        if self.store.folder:
            return list(map(self.store.read, spans))
        return list(map_in_order(self._read_checked, spans, CONNECTIONS))

    def _read_checked(self, span: Span) -> bytes:
        """What is prefetched is compared with any other download of the same bytes."""
        read = self.store.prefetch([span])
        return bytes(read(span))


def open_checkpoint(source: str | Path, revision: str | None = None) -> Checkpoint:
    store = open_store(source, revision)
    if CONFIG not in store.files:
        raise OrcaError(f"{source} has no {CONFIG}: it is not a model, or not a finished one")
    config = parse_json(read_whole(store, CONFIG, MAX_HEADER_BYTES), f"{store.name}/{CONFIG}")
    if not isinstance(config.get("model_type"), str):
        raise OrcaError(f"{source}: {CONFIG} has no model_type")
    index = _read_index(store)
    shards = sorted(set(index.values())) if index else _find_shards(store)
    _refuse_missing_shards(source, shards, store, index or {})
    headers = list(map_in_order(partial(read_header, store), shards, 1 if store.folder else CONNECTIONS))
    tensors = _merge(headers, index or {})
    if not tensors:
        raise OrcaError(f"{source} holds no tensors")
    return Checkpoint(store, config, tensors, index)


def open_store(source: str | Path, revision: str | None) -> Store:
    path = Path(source).expanduser()
    if path.is_dir():
        if revision:
            raise OrcaError(f"{source} is a folder, and a revision applies only to a Hub id")
        return Folder(path)
    if path.exists():
        raise OrcaError(f"{source} is a file: give the folder that holds config.json and the shards")
    if isinstance(source, Path) or not HUB_ID.fullmatch(source):
        raise OrcaError(f"{source} is neither a folder nor a Hub id such as owner/name")
    from .hub.repo import open_hub  # Imported late, as huggingface_hub is slow to start.

    return open_hub(source, revision)


def _read_index(store: Store) -> dict[str, str] | None:
    if INDEX not in store.files:
        return None
    text = read_whole(store, INDEX, MAX_HEADER_BYTES)
    index = parse_json(text, f"{store.name}/{INDEX}", check_depth=False).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise OrcaError(f"{INDEX} has no weight_map from tensor names to files")
    plain_names = {}
    for file in sorted(set(index.values())):
        path = PurePosixPath(file)
        if path.is_absolute() or len(path.parts) != 1:
            raise OrcaError(f"{INDEX} points outside the folder, at {file}")
        plain_names[file] = path.name
    if _is_stale(set(plain_names.values()), store):
        return None
    return {name: plain_names[file] for name, file in index.items()}


def _is_stale(listed: set[str], store: Store) -> bool:
    """Whether the index is left over from before the weights were merged, or sharded anew."""
    if listed.isdisjoint(store.files):
        return SINGLE_SHARD in store.files or any(map(_NUMBERED_SHARD.fullmatch, store.files))
    if SINGLE_SHARD in store.files and SINGLE_SHARD not in listed and listed.issubset(store.files):
        raise OrcaError(
            f"{store.name} holds two sets of weights: {SINGLE_SHARD}, and the shards in {INDEX}. "
            "Loaders differ in which they take, so remove the older one"
        )
    return False


def _find_shards(store: Store) -> list[str]:
    """Without an index. A numbered series is listed whole, so that a gap in it shows."""
    if SINGLE_SHARD in store.files:
        return [SINGLE_SHARD]
    found = [file for file in store.files if re.fullmatch(r"[^./][^/]*\.safetensors", file)]
    if not found:
        raise OrcaError(f"{store.name} has no .safetensors files")
    numbered = list(filter(None, map(_NUMBERED_SHARD.fullmatch, found)))
    if not numbered:
        return found
    first = 0 if any(int(match["number"]) == 0 for match in numbered) else 1
    digits = min(len(match["number"]) for match in numbered)
    shards = []
    for stem, ending, count in {match.group("stem", "ending", "count") for match in numbered}:
        for number in range(first, first + int(count)):
            shards.append(f"{stem}{number:0{digits}}{ending}")
    return sorted(shards)


def _refuse_missing_shards(source: str | Path, shards: list[str], store: Store, index: dict[str, str]) -> None:
    missing = sorted(set(shards).difference(store.files))
    if not missing:
        return
    message = f"{source} lacks {len(missing)} of {len(shards)} shards, first {missing[0]}"
    held = [name for name, file in index.items() if file == missing[0]]
    raise OrcaError(f"{message}, which holds {held[0]}" if held else message)


def _merge(headers: list[list[Stored]], index: dict[str, str]) -> dict[str, Stored]:
    """Where two shards hold one name, the index decides."""
    tensors: dict[str, Stored] = {}
    for header in headers:
        for tensor in header:
            earlier = tensors.get(tensor.name)
            if earlier and tensor.name not in index:
                raise OrcaError(f"{tensor.name} is in both {earlier.file} and {tensor.file}. Remove the older file")
            if not earlier or index[tensor.name] == tensor.file:
                tensors[tensor.name] = tensor
    if missing := [name for name in index if name not in tensors]:
        raise OrcaError(
            f"{index[missing[0]]} lacks {some(missing)}, which {INDEX} lists. "
            f"Download the shard again, or remove the index if it is stale"
        )
    return tensors

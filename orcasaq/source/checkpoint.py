"""A folder or repository of safetensors shards: a release, or a build."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from ..documents import digest, parse_json
from ..errors import OrcaError, some
from .headers import MAX_HEADER_BYTES, Stored, read_header
from .store import Span, Store, open_store, read_whole

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SAMPLE_BYTES = 256
_REQUESTS = 8


@dataclass(frozen=True)
class Checkpoint:
    store: Store
    config: dict[str, Any]
    tensors: dict[str, Stored]
    index: dict[str, str] | None

    @property
    def text_config(self) -> dict[str, Any]:
        nested = self.config.get("text_config")
        return self.config | nested if isinstance(nested, dict) else self.config

    def setting(self, *keys: str) -> int | None:
        """The first of these language-model settings that is a positive whole number."""
        found = map(self.text_config.get, keys)
        return next((value for value in found if type(value) is int and value > 0), None)

    @cached_property
    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @cached_property
    def fingerprint(self) -> str:
        """Tells weights apart without reading them whole, wherever they lie and however they are sharded.

        It covers every name, dtype and shape, and the first bytes of the first and last tensor of each kind.
        """
        tensors = sorted(self.tensors.values())
        kinds = [(re.sub(r"\d+", "", tensor.name), tensor) for tensor in tensors if tensor.nbytes]
        spans = [
            Span(tensor.file, tensor.start, tensor.start + min(tensor.nbytes, _SAMPLE_BYTES))
            for tensor in sorted({*dict(kinds).values(), *dict(reversed(kinds)).values()})
        ]
        with ThreadPoolExecutor(_REQUESTS) as pool:
            samples = [data.hex() for data in pool.map(self.store.read, spans)]
        return digest([[tensor[:3] for tensor in tensors], samples])

    def modified(self) -> int:
        """When a shard last changed, in nanoseconds. A pinned revision never does."""
        folder = self.store.folder
        if not folder or self.store.revision:
            return 0
        return max((folder / shard).stat().st_mtime_ns for shard in self.shards)


def open_checkpoint(source: str | Path, revision: str | None = None) -> Checkpoint:
    store = open_store(source, revision)
    if CONFIG not in store.files:
        raise OrcaError(f"{source} has no {CONFIG}: it is not a model, or not a finished one")
    config = read_json(store, CONFIG)
    if not isinstance(config.get("model_type"), str):
        raise OrcaError(f"{source}: {CONFIG} has no model_type")
    index = _read_index(store)
    shards = sorted(set(index.values())) if index else _find_shards(store)
    if missing := sorted(set(shards).difference(store.files)):
        held = next((f", which holds {name}" for name, file in (index or {}).items() if file == missing[0]), "")
        raise OrcaError(f"{source} lacks {len(missing)} of {len(shards)} shards, first {missing[0]}{held}")
    with ThreadPoolExecutor(1 if store.folder else _REQUESTS) as pool:
        headers = list(pool.map(lambda shard: read_header(store, shard), shards))
    return Checkpoint(store, config, _merge(headers, index or {}, source), index)


def read_json(store: Store, file: str) -> dict[str, Any]:
    return parse_json(read_whole(store, file, MAX_HEADER_BYTES), f"{store.name}/{file}")


def _read_index(store: Store) -> dict[str, str] | None:
    if INDEX not in store.files:
        return None
    index = read_json(store, INDEX).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise OrcaError(f"{INDEX} has no weight_map from tensor names to files")
    plain = {file: PurePosixPath(file) for file in set(index.values())}
    if outside := [file for file, path in plain.items() if path.is_absolute() or len(path.parts) != 1]:
        raise OrcaError(f"{INDEX} points outside the folder, at {some(sorted(outside))}")
    if _SINGLE in store.files and not any(str(path) in store.files for path in plain.values()):
        return None  # Left over from before the shards were merged.
    return {name: str(plain[file]) for name, file in index.items()}


def _find_shards(store: Store) -> list[str]:
    if _SINGLE in store.files:
        return [_SINGLE]
    found = [file for file in store.files if re.fullmatch(r"[^./][^/]*\.safetensors", file)]
    if not found:
        raise OrcaError(f"{store.name} has no .safetensors files")
    numbered = [
        match for file in found if (match := re.fullmatch(r"(model.*-)(\d+)(-of-(\d{1,6})\.safetensors)", file))
    ]
    if not numbered:
        return found
    first = min(1, *(int(match[2]) for match in numbered))
    digits = min(len(match[2]) for match in numbered)
    series = {(match[1], match[3], int(match[4])) for match in numbered}
    return sorted(f"{stem}{first + n:0{digits}}{end}" for stem, end, count in series for n in range(count))


def _merge(headers: list[list[Stored]], index: dict[str, str], source: str | Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for tensor in (tensor for header in headers for tensor in header):
        if tensor.name in tensors and tensor.name not in index:
            raise OrcaError(f"{tensor.name} is in both {tensors[tensor.name].file} and {tensor.file}")
        if tensor.name not in tensors or index[tensor.name] == tensor.file:
            tensors[tensor.name] = tensor
    if missing := [name for name in index if name not in tensors]:
        raise OrcaError(f"{index[missing[0]]} lacks {some(missing)}, which the index lists")
    if not tensors:
        raise OrcaError(f"{source} holds no tensors")
    return tensors

"""Comparing a build's files with its manifest."""

from functools import partial
from pathlib import Path

from zlib_ng import zlib_ng

from ..errors import OrcaError, some
from ..formats.safetensors import Span
from ..source.folder import Folder
from ..source.headers import read_header
from ..source.slabs import SLAB_BYTES
from ..threads import default_threads, map_in_order
from .manifest import Manifest, crc_text

_FEWEST_THREADS = 4  # A disk is fastest with several reads under way.
_BYTES_PER_THREAD = 64 << 20


def damaged_files(folder: Path, manifest: Manifest) -> list[str]:
    """One line for each file that is missing or has changed."""
    store = Folder(folder)
    problems = []
    for file, expected in manifest.files.items():
        if not (folder / file).exists() or file not in store.files:
            problems.append(f"{file} is missing")
        elif store.size(file) != expected.bytes:
            problems.append(f"{file} has {store.size(file):,} bytes, not {expected.bytes:,}")
        elif _crc_on_threads(store, Span(file, 0, expected.bytes)) != expected.crc32:
            tensors = _damaged_tensors(store, file, manifest)
            problems.append(f"{file} fails its checksum" + (f", in {some(tensors)}" if tensors else ""))
    return problems


def crc_of(store: Folder, span: Span) -> int:
    crc = 0
    for part in span.cut(SLAB_BYTES):
        crc = zlib_ng.crc32(store.read(part), crc)
    return crc


def _damaged_tensors(store: Folder, file: str, manifest: Manifest) -> list[str]:
    try:
        tensors = read_header(store, file)
    except OrcaError:  # Not a shard, or damaged in its header.
        return []
    return [
        tensor.name for tensor in tensors if _crc_on_threads(store, tensor.span) != manifest.tensors.get(tensor.name)
    ]


def _crc_on_threads(store: Folder, span: Span) -> str:
    parts = span.cut(_BYTES_PER_THREAD)
    crcs = list(map_in_order(partial(crc_of, store), parts, max(_FEWEST_THREADS, default_threads())))
    total = 0
    for part, crc in zip(parts, crcs):
        total = zlib_ng.crc32_combine(total, crc, part.nbytes)
    return crc_text(total)

"""Comparing a build's files with its manifest."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from ..errors import OrcaError, some
from ..source.headers import read_header
from ..source.slabs import SLAB_BYTES
from ..source.store import Folder, Span

_PIECE_BYTES = 256 << 20


def damaged_files(folder: Path, manifest: dict[str, Any]) -> list[str]:
    store, problems = Folder(folder), []
    with ThreadPoolExecutor(4) as pool:

        def crc(span: Span) -> str:
            pieces, total = _cut(span, _PIECE_BYTES), 0
            for piece, value in zip(pieces, pool.map(lambda piece: _crc(store, piece), pieces)):
                total = zlib_ng.crc32_combine(total, value, piece.stop - piece.start)
            return f"{total:08x}"

        for file, expected in manifest["files"].items():
            if file not in store.files:
                problems.append(f"{file} is missing")
            elif store.size(file) != expected["bytes"]:
                problems.append(f"{file} has {store.size(file):,} bytes, not {expected['bytes']:,}")
            elif crc(Span(file, 0, expected["bytes"])) != expected["crc32"]:
                try:
                    held = read_header(store, file)
                except OrcaError:  # Not a shard, or damaged in its header.
                    held = []
                wrong = [tensor.name for tensor in held if crc(tensor.span) != manifest["tensors"].get(tensor.name)]
                problems.append(f"{file} fails its checksum" + (f", in {some(wrong)}" if wrong else ""))
    return problems


def _cut(span: Span, size: int) -> list[Span]:
    return [Span(span.file, start, min(start + size, span.stop)) for start in range(span.start, span.stop, size)]


def _crc(store: Folder, span: Span) -> int:
    value = 0
    for piece in _cut(span, SLAB_BYTES):
        value = zlib_ng.crc32(store.read(piece), value)
    return value

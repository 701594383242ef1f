"""Where a checkpoint's bytes come from."""

import os
import re
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

from ..errors import OrcaError


class Span(NamedTuple):
    file: str
    start: int
    stop: int


Read = Callable[[Span], bytes | memoryview]


class Store(Hashable, Protocol):
    name: str  # A Hub id or a folder's own name. It is published, so it is never a path.
    revision: str | None
    files: list[str]
    folder: Path | None

    def size(self, file: str) -> int: ...

    def read(self, span: Span) -> bytes: ...

    def prefetch(self, spans: Iterable[Span]) -> Read:
        """A reader for these spans, which may have fetched them together."""


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.folder: Path | None = self.path
        cached = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})$", str(self.path))
        self.name = f"{cached[1]}/{cached[2]}" if cached else self.path.name
        self.revision = cached[3] if cached else None
        found = [*self.path.iterdir(), *self.path.glob("additional_chat_templates/*")]
        self.files = sorted(str(file.relative_to(self.path)) for file in found if file.is_file())

    def size(self, file: str) -> int:
        return (self.path / file).stat().st_size

    def read(self, span: Span) -> bytes:
        return read_file(self.path / span.file, span)

    def prefetch(self, spans: Iterable[Span]) -> Read:
        return self.read


def read_file(path: Path, span: Span) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, span.stop - span.start, span.start)
    finally:
        os.close(descriptor)
    if len(data) != span.stop - span.start:
        raise OrcaError(f"{path} is truncated: it ends before byte {span.stop:,}")
    return data


def read_whole(store: Store, file: str, limit: int = 500_000_000) -> bytes:
    size = store.size(file)
    if size > limit:
        raise OrcaError(f"{file} has {size:,} bytes, over the limit of {limit:,}")
    return store.read(Span(file, 0, size)) if size else b""


def open_store(source: str | Path, revision: str | None = None) -> Store:
    path = Path(source).expanduser()
    if path.is_dir():
        if revision:
            raise OrcaError(f"{source} is a folder, and a revision applies only to a Hub id")
        return Folder(path)
    if path.exists():
        raise OrcaError(f"{source} is a file: give the folder that holds config.json and the shards")
    if isinstance(source, Path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise OrcaError(f"{source} is neither a folder nor a Hub id such as owner/name")
    from .hub import open_hub

    return open_hub(source, revision)

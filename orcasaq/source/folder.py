"""A checkpoint's files in a local folder."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from ..errors import OrcaError
from ..formats.safetensors import Read, Span
from .prefetching import read_together

_WORTH_A_CALL = 8192  # Bytes that take about as long to copy as a system call does.
_HUB_SNAPSHOT = re.compile(r"/models--(?P<owner>[^/]+?)--(?P<model>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})$")


class Folder:
    """A `Store`. A snapshot in the Hub's cache takes the name and revision of its repository."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.folder: Path | None = self.path
        self.name = self.path.name
        self.revision: str | None = None
        if snapshot := _HUB_SNAPSHOT.search(str(self.path)):
            self.name = f"{snapshot['owner']}/{snapshot['model']}"
            self.revision = snapshot["commit"]
        self.files: list[str] = []
        for found in sorted([*self.path.iterdir(), *self.path.glob("additional_chat_templates/*")]):
            # A dangling link is listed, so that it is refused if it is needed, and not taken for an absent file.
            if found.is_file() or not found.exists():
                self.files.append(str(found.relative_to(self.path)))

    def size(self, file: str) -> int:
        path = self.path / file
        if path.is_symlink() and not path.exists():
            raise OrcaError(f"{file} is a link to {path.readlink()}, which doesn't exist")
        return path.stat().st_size

    def read(self, span: Span) -> bytes:
        return read_file(f"{self.path}/{span.file}", span)

    def prefetch(self, spans: Iterable[Span]) -> Read:
        """Only small spans, which are mostly scales. A large one should still be in the CPU's cache when it is used."""
        small = [span for span in spans if span.nbytes < _WORTH_A_CALL]
        from_memory = read_together(self.read, small, _WORTH_A_CALL)
        return lambda span: from_memory(span) if span.nbytes < _WORTH_A_CALL else self.read(span)

    def running_hash(self, file: str) -> None:
        return None

    def local_path(self, file: str) -> Path | None:
        return self.path / file


def read_file(path: str | Path, span: Span) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, span.nbytes, span.start)
    finally:
        os.close(descriptor)
    if len(data) != span.nbytes:
        raise OrcaError(f"{path} is truncated: it ends before byte {span.stop:,}")
    return data

"""A checkpoint's files in a local folder."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from ..errors import OrcaError
from ..formats.safetensors import Read, Span
from .integrity import Ledgers

_WORTH_A_CALL = 8192  # Bytes that take about as long to copy as a system call does.
_LONGEST_RUN = 1 << 20
_RUNS_KEPT = 4  # The weights', and those of their scales.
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
        """Small neighbours are read together, and only when they are wanted, so that they are in the CPU's cache."""
        run_of = {}
        for neighbours in _neighbours(spans):
            run = Span(neighbours[0].file, neighbours[0].start, max(span.stop for span in neighbours))
            run_of.update(dict.fromkeys(neighbours, run))
        read_shared = lru_cache(_RUNS_KEPT)(self.read)

        def serve(span: Span) -> bytes | memoryview:
            run = run_of[span]
            if run == span:
                return self.read(span)
            return memoryview(read_shared(run))[span.start - run.start : span.stop - run.start]

        return serve

    @property
    def ledgers(self) -> Ledgers:
        return Ledgers(self.size)

    def running_hash(self, file: str) -> None:
        return None

    def local_path(self, file: str) -> Path | None:
        return self.path / file


def _neighbours(spans: Iterable[Span]) -> list[list[Span]]:
    groups: list[list[Span]] = []
    for span in sorted(spans):
        group = groups[-1] if groups else None
        is_near = group and group[-1].file == span.file and span.start - group[-1].stop <= _WORTH_A_CALL
        if group and is_near and span.stop - group[0].start <= _LONGEST_RUN:
            group.append(span)
        else:
            groups.append([span])
    return groups


def read_file(path: str | Path, span: Span) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, span.nbytes, span.start)
    finally:
        os.close(descriptor)
    if len(data) != span.nbytes:
        raise OrcaError(f"{path} is truncated: it ends before byte {span.stop:,}")
    return data

"""Writing rows of tensors at their planned offsets. Nothing else writes weights."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from ..disk import sync
from ..formats.checksums import Checksums
from ..formats.safetensors import Stored
from ..planning.entries import Entry
from ..planning.plan import Build
from ..rounding.methods import Action, Quantize, is_calibrated


class Output(NamedTuple):
    """What one build does to a tensor, and where the result goes."""

    build: str
    shard: str  # A path. All of one module's tensors lie in one shard.
    action: Action
    stored: tuple[Stored, ...]

    @classmethod
    def of(cls, build: Build, entry: Entry, folder: Path) -> Output:
        stored = build.stored(entry)
        return cls(build.name, str(folder / stored[0].file), entry.action, stored)

    @property
    def is_calibrated(self) -> bool:
        return is_calibrated(self.action)

    @property
    def needs_importance(self) -> bool:
        """The data-free kind."""
        return isinstance(self.action, Quantize) and self.action.rounding.weighs_columns and not self.is_calibrated


class Writer:
    """Keeps the checksums of all that it writes, by build."""

    def __init__(self) -> None:
        self.written: dict[str, Checksums] = {}
        self._descriptors: dict[str, int] = {}

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    @property
    def shards(self) -> list[str]:
        return list(self._descriptors)

    def write(self, output: Output, row: int, arrays: Sequence[np.ndarray], known_crc: int | None = None) -> None:
        """An array of rows for each of the output's first tensors. `known_crc` is that of the first array."""
        if output.shard not in self._descriptors:
            self._descriptors[output.shard] = os.open(output.shard, os.O_WRONLY)
        if output.build not in self.written:
            self.written[output.build] = Checksums()
        for stored, array in zip(output.stored, arrays):
            rows = np.ascontiguousarray(array).view(np.uint8)
            offset = row * rows.shape[1]
            data = rows.ravel().data
            _write_all(self._descriptors[output.shard], data, stored.start + offset)
            crc = zlib_ng.crc32(data) if known_crc is None else known_crc
            self.written[output.build].add(stored, offset, len(data), crc)
            known_crc = None


def flush(path: str | Path) -> None:
    with open(path, "r+b") as shard:
        sync(shard.fileno())
        if hasattr(os, "posix_fadvise"):  # Not on macOS. Reusing these pages is quicker than finding new ones.
            os.posix_fadvise(shard.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data = data[count:]
        offset += count

"""Checking downloaded bytes against the hash that the Hub publishes for their file.

A hash covers a whole file, in order, and a conversion also reads some bytes out of order, such as scales. So one pass
goes through a `RunningHash`, and `Ledgers` hold every other read to what that pass saw.
"""

import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from ..errors import OrcaError
from ..formats.dtypes import ceil_div
from ..formats.safetensors import Span
from ..stopping import POLL_SECONDS, raise_if_stopped

_BLOCKS_IN_A_FILE = 1 << 15
_SMALLEST_BLOCK = 1 << 9
_LARGEST_BLOCK = 1 << 17
_ADVICE = "Some of it was damaged on the way. Run the same command again"


class PublishedHash(NamedTuple):
    algorithm: str
    value: str
    prefix: bytes = b""  # Git hashes a header before the contents.


class RunningHash:
    """Of one file, which arrives in parts on several threads."""

    def __init__(self, published: PublishedHash, size: int) -> None:
        self._published = published
        self._size = size
        self._hash = hashlib.new(published.algorithm, published.prefix)
        self._reached = 0
        self._advanced = threading.Condition()

    def add(self, span: Span, data: bytes | memoryview) -> None:
        """It waits for all earlier parts. The last one raises if the file is not the published one."""
        with self._advanced:
            while not self._advanced.wait_for(lambda: self._reached == span.start, POLL_SECONDS):
                raise_if_stopped()
            self._hash.update(data)
            self._reached = span.stop
            self._advanced.notify_all()
        if span.stop == self._size and self._hash.hexdigest() != self._published.value:
            raise OrcaError(f"{span.file} doesn't have the hash that the Hub publishes for it. {_ADVICE}")


class Ledgers:
    """A checksum for each block that has been downloaded, by file. A block that comes again must be the same."""

    def __init__(self, size_of: Callable[[str], int]) -> None:
        self._size_of = size_of
        self._crcs: dict[str, np.ndarray] = {}  # 0 stands for a block that hasn't come.
        self._lock = threading.Lock()

    def whole_blocks(self, span: Span) -> Span:
        block = self._block(span.file)
        stop = ceil_div(span.stop, block) * block
        return Span(span.file, span.start - span.start % block, min(stop, self._size_of(span.file)))

    def note(self, span: Span, data: memoryview) -> None:
        """`span` is of whole blocks."""
        block = self._block(span.file)
        crcs = [zlib_ng.crc32(data[start : start + block]) or 1 for start in range(0, len(data), block)]
        self._merge(span.file, span.start // block, np.array(crcs, np.uint32))

    def export(self, files: Iterable[str]) -> dict[str, bytes]:
        return {file: self._crcs[file].astype("<u4").tobytes() for file in files if file in self._crcs}

    def take_in(self, exported: Mapping[str, bytes]) -> None:
        """What another machine or an earlier run saw."""
        for file, crcs in exported.items():
            self._merge(file, 0, np.frombuffer(crcs, "<u4"))

    def _block(self, file: str) -> int:
        return min(max(self._size_of(file) // _BLOCKS_IN_A_FILE, _SMALLEST_BLOCK), _LARGEST_BLOCK)

    def _merge(self, file: str, first: int, crcs: np.ndarray) -> None:
        blocks = ceil_div(self._size_of(file), self._block(file))
        with self._lock:
            if file not in self._crcs:
                self._crcs[file] = np.zeros(blocks, np.uint32)
            known = self._crcs[file][first : first + len(crcs)]
            if ((known != 0) & (crcs != 0) & (known != crcs)).any():
                raise OrcaError(f"two downloads of the same part of {file} differ. {_ADVICE}")
            known |= crcs

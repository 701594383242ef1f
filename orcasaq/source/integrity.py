"""Checking downloaded bytes against the hash that the Hub publishes for their file.

A hash covers a whole file, in order, and a conversion also reads some bytes out of order, such as scales. So one pass
goes through a `RunningHash`, and a `Ledger` holds every other read to what that pass saw.
"""

import hashlib
import threading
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
_ADVICE = "It was damaged on the way. Run the same command again"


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


class Ledger:
    """A checksum for each block of one file that has been downloaded. A block that comes again must be the same."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._block = min(max(size // _BLOCKS_IN_A_FILE, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        self._crcs = np.zeros(ceil_div(size, self._block), np.uint32)
        self._lock = threading.Lock()

    def whole_blocks(self, span: Span) -> Span:
        start = span.start - span.start % self._block
        stop = ceil_div(span.stop, self._block) * self._block
        return Span(span.file, start, min(stop, self._size))

    def note(self, span: Span, data: memoryview) -> None:
        """`span` is of whole blocks."""
        starts = range(0, len(data), self._block)
        crcs = [zlib_ng.crc32(data[start : start + self._block]) or 1 for start in starts]  # 0 stands for unseen.
        first = span.start // self._block
        with self._lock:
            known = self._crcs[first : first + len(crcs)]
            if ((known != 0) & (known != crcs)).any():
                raise OrcaError(f"two downloads of the same part of {span.file} differ. {_ADVICE}")
            known[:] = crcs

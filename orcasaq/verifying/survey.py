"""One look at every byte of a source. It gives the source's checksum, and finds damage.

A conversion surveys the bytes that it reads anyway. Whatever else must know a source has a `Surveyor`.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import NamedTuple

from zlib_ng import zlib_ng

from ..documents import digest
from ..errors import OrcaError
from ..formats.checksums import Checksums
from ..formats.safetensors import Read, Span, Stored
from ..planning.layout import Layout
from ..progress import progress_bar
from ..source import slabs
from ..source.store import Store
from ..threads import map_in_order, threads_to_read
from .zeros import Dense, count_zero_rows, dense_tensors, refuse_unlikely_zeros

CHUNK_BYTES = 32 << 20


class Extent(NamedTuple):
    """Some of one source tensor's bytes, which are read in one go. If it is `dense`, they are whole rows."""

    stored: Stored
    span: Span
    dense: Dense | None


@dataclass
class Survey:
    """What was seen in some extents. Surveys of different extents add up."""

    checksums: Checksums = field(default_factory=Checksums)
    zero_rows: dict[str, int] = field(default_factory=dict)

    def add(self, extent: Extent, data: bytes | memoryview) -> int:
        """Returns the CRC-32 of `data`, which is the extent's bytes."""
        stored = extent.stored
        crc = zlib_ng.crc32(data)
        self.checksums.add(stored, extent.span.start - stored.start, len(data), crc)
        if extent.dense and (count := count_zero_rows(stored, extent.dense, data)):
            self._add_zero_rows(stored.name, count)
        return crc

    def update(self, other: Survey) -> None:
        self.checksums.update(other.checksums)
        for name, count in other.zero_rows.items():
            self._add_zero_rows(name, count)

    def conclude(self, layout: Layout) -> str:
        """The source's checksum, once all of it has been seen. It doesn't depend on sharding or file names."""
        refuse_unlikely_zeros(layout, self.zero_rows)
        pair = layout.inventory.stored_pair
        if pair and pair.look_alike and self.checksums.crc(pair.head) != self.checksums.crc(pair.embedding):
            raise OrcaError(
                f"{pair.head} differs from {pair.embedding.name} in a few rows, so transformers would use it. "
                "Download the release, and convert that with --force: it is then compared whole, and kept"
            )
        tensors = layout.source.tensors
        return digest([(name, self.checksums.crc(tensors[name])) for name in sorted(tensors)])

    def _add_zero_rows(self, name: str, count: int) -> None:
        self.zero_rows[name] = self.zero_rows.get(name, 0) + count


class Surveyor:
    """Surveys what a run reads anyway, from any thread, and at the end whatever is left."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._dense = dense_tensors(layout)
        self._total = Survey()
        self._claimed: dict[str, list[Span]] = defaultdict(list)
        self._lock = threading.Lock()
        self._failure: OrcaError | None = None

    def add(self, read_slabs: Iterable[slabs.Slab], read: Read) -> None:
        """`read` serves the slabs, and their scales. Bytes that were seen before are passed over."""
        extents = []
        with self._lock:
            for slab in read_slabs:
                extents += self._claim(slab.weight.stored, slab.span)
                for stored, span in product(
                    slab.weight.scales.tensors if slab.weight.scales else (), slab.side_spans()
                ):
                    if span.file == stored.file and stored.start <= span.start < stored.span.stop:
                        extents += self._claim(stored, span)
        survey = Survey()
        with self._keeping_failure():
            for extent in extents:
                survey.add(extent, read(extent.span))
        with self._lock:
            self._total.update(survey)

    def finish(self, progress: bool) -> str:
        """The source's checksum. Raises if it is damaged."""
        if self._failure:
            raise self._failure
        store = self._layout.source.store
        extents = []
        for stored in in_file_order(self._layout):
            extents += self._claim(stored, stored.span)
        sized = [(extent, extent.span.nbytes) for extent in extents]
        unread = sum(nbytes for _, nbytes in sized)
        surveys = map_in_order(partial(_survey, store), in_chunks(sized), threads_to_read(store))
        is_shown = progress and unread > 0
        with self._keeping_failure(), closing(surveys), progress_bar("Reading the source", unread, is_shown) as bar:
            for survey, nbytes in surveys:
                self._total.update(survey)
                bar.update(nbytes)
        return self._total.conclude(self._layout)

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        """What was claimed and then failed is never read again, so there can be no checksum."""
        try:
            yield
        except OrcaError as error:
            self._failure = error
            raise

    def _claim(self, stored: Stored, span: Span) -> list[Extent]:
        """The parts of the span that nobody has claimed yet."""
        claimed = self._claimed[stored.name]
        gaps = []
        start = span.start
        for other in sorted(claimed):
            if other.start < span.stop and other.stop > start:
                gaps.append(Span(span.file, start, other.start))
                start = other.stop
        gaps.append(Span(span.file, start, span.stop))
        extents = []
        for gap in gaps:
            if gap.start < gap.stop:
                claimed.append(gap)
                extents += extents_of(stored, gap, self._dense.get(stored.name))
        return extents


def in_file_order(layout: Layout) -> list[Stored]:
    """Every tensor of the source. Each weight is described by its true rows."""
    tensors = dict(layout.source.tensors)
    for weight in layout.weights.values():
        tensors[weight.stored.name] = weight.stored
    return sorted(tensors.values(), key=lambda stored: (stored.file, stored.start))


def extents_of(stored: Stored, span: Span, dense: Dense | None) -> list[Extent]:
    """Some of a tensor's rows, in extents of about a slab."""
    size = slabs.SLAB_BYTES
    if 0 < span.nbytes <= size:
        return [Extent(stored, span, dense)]
    if dense and stored.row_bytes:
        size = max(1, size // stored.row_bytes) * stored.row_bytes
    return [Extent(stored, part, dense) for part in span.cut(size)]


def in_chunks[Item](sized_items: Iterable[tuple[Item, int]]) -> Iterator[list[Item]]:
    """Runs of about CHUNK_BYTES, from items that each come with their size."""
    chunk = []
    filled = 0
    for item, nbytes in sized_items:
        chunk.append(item)
        filled += nbytes
        if filled >= CHUNK_BYTES:
            yield chunk
            chunk = []
            filled = 0
    if chunk:
        yield chunk


def _survey(store: Store, extents: list[Extent]) -> tuple[Survey, int]:
    read = store.prefetch(extent.span for extent in extents)
    survey = Survey()
    for extent in extents:
        survey.add(extent, read(extent.span))
    return survey, sum(extent.span.nbytes for extent in extents)

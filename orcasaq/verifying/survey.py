"""One look at every byte of a source. It gives the source's checksum, and finds damage.

A conversion surveys the bytes that it reads anyway. Whatever else must know a source calls `survey_source`.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from zlib_ng import zlib_ng

from ..documents import digest
from ..errors import OrcaError
from ..formats.checksums import Checksums
from ..formats.safetensors import Span, Stored
from ..planning.layout import Layout
from ..progress import progress_bar
from ..source import slabs
from ..source.store import Store
from ..threads import map_in_order, threads_to_read
from .zeros import Dense, count_zero_rows, dense_tensors, refuse_unlikely_zeros

CHUNK_BYTES = 32 << 20
Item = TypeVar("Item")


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

    def update(self, other: "Survey") -> None:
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
                "Set tie_word_embeddings to false in the source's config.json, and start again"
            )
        tensors = layout.source.tensors
        return digest([(name, self.checksums.crc(tensors[name])) for name in sorted(tensors)])

    def _add_zero_rows(self, name: str, count: int) -> None:
        self.zero_rows[name] = self.zero_rows.get(name, 0) + count


def survey_source(layout: Layout, progress: bool) -> str:
    """Read a whole source for its checksum. Raises if it is damaged."""
    source = layout.source
    dense = dense_tensors(layout)

    def sized_extents() -> Iterator[tuple[Extent, int]]:
        for stored in in_file_order(layout):
            for extent in extents_of(stored, stored.span, dense.get(stored.name)):
                yield extent, extent.span.nbytes

    total = Survey()
    surveys = map_in_order(partial(_survey, source.store), in_chunks(sized_extents()), threads_to_read(source.store))
    with closing(surveys), progress_bar("Reading the source", source.nbytes, progress) as bar:
        for survey, nbytes in surveys:
            total.update(survey)
            bar.update(nbytes)
    return total.conclude(layout)


def in_file_order(layout: Layout) -> list[Stored]:
    """Every tensor of the source. Each weight is described by its true rows."""
    tensors = dict(layout.source.tensors)
    for weight in layout.weights.values():
        tensors[weight.stored.name] = weight.stored
    return sorted(tensors.values(), key=lambda stored: (stored.file, stored.start))


def extents_of(stored: Stored, span: Span, dense: Dense | None) -> list[Extent]:
    """Some of a tensor's rows, in extents of about a slab."""
    size = slabs.SLAB_BYTES
    if dense and stored.row_bytes:
        size = max(1, size // stored.row_bytes) * stored.row_bytes
    return [Extent(stored, part, dense) for part in span.cut(size)]


def in_chunks(sized_items: Iterable[tuple[Item, int]]) -> Iterator[list[Item]]:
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

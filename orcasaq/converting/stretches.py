"""Taking a streamed shard from its first byte to its last, so that its hash can be checked as it is converted."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import groupby
from typing import NamedTuple

from ..formats.safetensors import Span
from ..source.store import Store
from ..threads import default_threads
from ..verifying import survey
from .chunks import Chunk
from .journal import Receipt
from .work import convert_chunk

# If downloaded chunks shared the cores they would all finish together, and the link would stand idle until then.
_cores = threading.Semaphore(default_threads())


class Stretch(NamedTuple):
    """A run of a shard: a chunk, or bytes that are only hashed, such as a header or what an earlier run converted."""

    span: Span
    chunk: Chunk | None
    is_hashed: bool = True


class Outcome(NamedTuple):
    receipts: list[Receipt]
    is_confirmed: bool  # Whether these and all earlier ones rest on bytes that have no check still to pass.


def in_batches(store: Store, chunks: Iterable[Chunk], on_a_cluster: bool) -> Iterator[list[Stretch]]:
    """The workers' tasks. On a cluster, a streamed shard is one: its hash and its signed URL stay on one machine."""
    for file, its_chunks in groupby(chunks, lambda chunk: chunk.span.file):
        if store.running_hash(file):
            stretches = _whole_shard(file, store.size(file), its_chunks)
        else:
            stretches = (Stretch(chunk.span, chunk, is_hashed=False) for chunk in its_chunks)
        if on_a_cluster and not store.folder:
            yield list(stretches)
        else:
            yield from ([stretch] for stretch in stretches)


def convert_batch(store: Store, must_flush: bool, batch: list[Stretch]) -> Outcome:
    file, _, reached = batch[-1].span
    running_hash = store.running_hash(file) if batch[-1].is_hashed else None
    receipts = []
    for span, chunk, _ in batch:
        spans = list(chunk.spans()) if chunk else []
        if running_hash is None:
            read = store.prefetch(spans)
        else:
            read = store.prefetch([span, *spans])
            running_hash.add(span, read(span))
            # This hash doesn't cover scales in another shard, so those have to come twice the same.
            store.prefetch(other for other in spans if other.file != file)
        if chunk:
            with nullcontext() if store.folder else _cores:
                receipts.append(convert_chunk(read, must_flush, chunk))
    return Outcome(receipts, running_hash is None or reached == store.size(file))


def _whole_shard(file: str, size: int, chunks: Iterable[Chunk]) -> Iterator[Stretch]:
    reached = 0
    for chunk in chunks:
        yield from _only_hashed(Span(file, reached, chunk.span.start))
        yield Stretch(chunk.span, chunk)
        reached = chunk.span.stop
    yield from _only_hashed(Span(file, reached, size))


def _only_hashed(span: Span) -> list[Stretch]:
    return [Stretch(part, None) for part in span.cut(survey.CHUNK_BYTES)]

"""Taking a streamed shard from its first byte to its last, so that its hash can be checked as it is converted."""

import threading
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from ..errors import OrcaError
from ..formats.safetensors import Read, Span
from ..source.store import Store
from ..stopping import raise_if_stopped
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


class Outcome(NamedTuple):
    """Of one task. Shards are streamed in the order of their names."""

    receipts: list[Receipt]
    awaited: str  # The last shard that they rest on, of those that have a hash to pass. Empty if there is none.
    passed: str  # The shard that passed its hash with this task. Empty if none did.
    ledgers: dict[str, bytes]  # What another machine downloaded, by shard.


def in_batches(store: Store, chunks: Iterable[Chunk], on_a_cluster: bool) -> Iterator[list[Stretch]]:
    """The workers' tasks. On a cluster, a streamed shard is one: its hash and its signed URL stay on one machine."""
    if store.folder:
        yield from ([Stretch(chunk.span, chunk)] for chunk in chunks)
        return
    for file, its_chunks in groupby(chunks, lambda chunk: chunk.span.file):
        stretches = _whole_shard(file, store.size(file), its_chunks)
        if on_a_cluster:
            yield list(stretches)
        else:
            yield from ([stretch] for stretch in stretches)


def convert_batch(store: Store, on_a_cluster: bool, batch: list[Stretch]) -> Outcome:
    file, _, reached = batch[-1].span
    running_hash = store.running_hash(file)
    receipts = []
    files_read = set()
    for span, chunk in batch:
        spans = list(chunk.spans()) if chunk else []
        files_read |= {each.file for each in spans}
        read = store.prefetch([span, *spans] if running_hash else spans)
        if running_hash:
            running_hash.add(span, read(span))
        if chunk:
            convert = convert_chunk if store.local_path(file) else _convert_streamed
            receipts.append(convert(read, on_a_cluster, chunk))
    return Outcome(
        receipts,
        awaited=max(filter(store.running_hash, files_read), default=""),
        passed=file if running_hash and reached == store.size(file) else "",
        ledgers=store.ledgers.export(files_read) if on_a_cluster else {},
    )


def _convert_streamed(read: Read, on_a_cluster: bool, chunk: Chunk) -> Receipt:
    with _cores:
        raise_if_stopped()
        try:
            return convert_chunk(read, on_a_cluster, chunk)
        except OrcaError as error:
            raise OrcaError(f"{error}. It may have been damaged on the way: first run the same command again") from None


def _whole_shard(file: str, size: int, chunks: Iterable[Chunk]) -> Iterator[Stretch]:
    reached = 0
    for chunk in chunks:
        yield from _only_hashed(Span(file, reached, chunk.span.start))
        yield Stretch(chunk.span, chunk)
        reached = chunk.span.stop
    yield from _only_hashed(Span(file, reached, size))


def _only_hashed(span: Span) -> list[Stretch]:
    return [Stretch(part, None) for part in span.cut(survey.CHUNK_BYTES)]

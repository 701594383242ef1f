"""Finding which of an earlier run's work still stands. Neither the source nor the output is taken on trust."""

from collections.abc import Iterator
from contextlib import closing
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..artifact.checksums import crc_of
from ..errors import OrcaError
from ..formats.checksums import Checksums
from ..formats.safetensors import Span, Stored
from ..progress import progress_bar
from ..source.folder import Folder
from ..source.store import Store
from ..threads import HUB_THREADS
from .chunks import Chunk, Chunks
from .job import Job
from .journal import Receipt
from .work import inputs_crc
from .workers import Threads, Workers


class Written(NamedTuple):
    """What a receipt says that one build's folder holds."""

    folder: Path
    tensors: list[Stored]
    checksums: Checksums


class _Claim(NamedTuple):
    receipt: Receipt
    written: list[Written]
    chunk: Chunk | None  # None if the source is known to be unchanged.


class _Finding(Enum):
    STANDS = auto()
    OUTPUT_CHANGED = auto()
    SOURCE_CHANGED = auto()


def keep_earlier_chunks(job: Job, chunks: Chunks, workers: Workers, progress: bool) -> dict[str, int]:
    """Count those that stand toward the job, and return their sizes by key. The rest are to be done again.

    That is how a job carries on after a shard is repaired. Other weights under another name are another model.
    """
    kept: dict[str, int] = {}
    if not job.journal.has_earlier_work:
        return kept
    source = job.plan.layout.source
    _recall_ledgers(job)
    if not (source.store.folder or job.source_is_unchanged):
        workers = Threads(HUB_THREADS)  # What they download must reach this process's ledgers.
    findings = workers.map(partial(_examine, source.store), _claims(job, chunks))
    with closing(findings), progress_bar("Checking earlier work", source.nbytes, progress) as bar:
        for receipt, finding in findings:
            if finding is _Finding.SOURCE_CHANGED and job.source_was_renamed and not job.force:
                job.refuse_as_other("source")
            if finding is _Finding.STANDS:
                job.count(receipt)
                kept[receipt.key] = receipt.source_bytes
            bar.update(receipt.source_bytes)
    return kept


def ledger_receipt(store: Store, shard: str) -> Receipt:
    """For a shard that has passed its hash, so that a later run can check what it reads of it again."""
    ledger = store.ledgers.export([shard]).get(shard, b"")
    return Receipt(_ledger_key(store, shard), {}, ledger=ledger.hex())


def _recall_ledgers(job: Job) -> None:
    source = job.plan.layout.source
    for shard in source.shards:
        if receipt := job.journal.earlier_receipt(_ledger_key(source.store, shard)):
            source.store.ledgers.take_in({shard: bytes.fromhex(receipt.ledger)})


def _ledger_key(store: Store, shard: str) -> str:
    return f"ledger of {shard} at {store.revision}"


def claimed_outputs(job: Job, receipt: Receipt) -> list[Written] | None:
    """None if the receipt is from a run that didn't write all the builds that are now to be written."""
    claimed = []
    for build, folder in job.folders.items():
        checksums = receipt.written.get(build.name)
        if checksums is None:
            return None
        tensors = [build.tensors[name] for name in checksums.shares]
        claimed.append(Written(folder, tensors, checksums))
    return claimed


def is_on_disk(written: Written) -> bool:
    found = Checksums()
    try:
        store = Folder(written.folder)
        for tensor in written.tensors:
            for start, stop in written.checksums.shares[tensor.name].ranges():
                span = Span(tensor.file, tensor.start + start, tensor.start + stop)
                found.add(tensor, start, span.nbytes, crc_of(store, span))
    except FileNotFoundError, OrcaError:  # Deleted, or cut short.
        return False
    return found == written.checksums


def _claims(job: Job, chunks: Chunks) -> Iterator[_Claim]:
    source_is_unchanged = job.source_is_unchanged
    for chunk in chunks:
        receipt = job.journal.earlier_receipt(chunk.key)
        if receipt is None or (written := claimed_outputs(job, receipt)) is None:
            continue
        if not source_is_unchanged:
            yield _Claim(receipt, written, chunk)
        elif receipt.importance_crc == chunk.importance_crc:  # Or a norm was damaged on the way, then or now.
            yield _Claim(receipt, written, None)


def _examine(store: Store, claim: _Claim) -> tuple[Receipt, _Finding]:
    if claim.chunk and inputs_crc(store, claim.chunk) != claim.receipt.inputs_crc:
        return claim.receipt, _Finding.SOURCE_CHANGED
    if not all(map(is_on_disk, claim.written)):
        return claim.receipt, _Finding.OUTPUT_CHANGED
    return claim.receipt, _Finding.STANDS

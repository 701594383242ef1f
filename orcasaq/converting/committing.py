"""Moving finished work into the journal. Its data reaches the disk first."""

import time
from pathlib import Path

from ..planning.plan import Build
from ..threads import map_in_order
from .journal import Journal, Receipt
from .writer import flush

COMMIT_SECONDS = 0.1  # Flushing often also keeps few pages dirty, which measured faster.
_FLUSHES_AT_ONCE = 8


class Committer:
    """A receipt is recorded once it is confirmed, which for a streamed shard waits for the shard's hash."""

    def __init__(self, journal: Journal, folders: dict[Build, Path]) -> None:
        self._journal = journal
        self._folders = folders
        self._unflushed: set[Path] = set()
        self._unconfirmed: list[Receipt] = []
        self._confirmed: list[Receipt] = []
        self._last_commit = time.monotonic()

    def add(self, receipt: Receipt) -> None:
        for build, folder in self._folders.items():
            shards = {build.tensors[name].file for name in receipt.written[build.name].shares}
            self._unflushed.update(folder / shard for shard in shards)
        self._unconfirmed.append(receipt)

    def confirm(self) -> None:
        """All that has been added."""
        self._confirmed += self._unconfirmed
        self._unconfirmed = []

    def commit_if_due(self) -> None:
        if time.monotonic() - self._last_commit >= COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        """What waited for a flush that fails is dropped, as a second flush wouldn't report the loss."""
        receipts = self._confirmed
        shards = self._unflushed
        self._confirmed = []
        self._unflushed = set()
        list(map_in_order(flush, shards, _FLUSHES_AT_ONCE))
        if receipts:
            self._journal.record(receipts)
        self._last_commit = time.monotonic()

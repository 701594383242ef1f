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
    """Work on a streamed source is recorded only when every shard that it rests on has passed its hash."""

    def __init__(self, journal: Journal, folders: dict[Build, Path]) -> None:
        self._journal = journal
        self._folders = folders
        self._unflushed: set[Path] = set()
        self._held: list[tuple[str, Receipt]] = []  # Each with the shard that it waits for.
        self._passed = ""
        self._confirmed: list[Receipt] = []
        self._last_commit = time.monotonic()

    def add(self, receipt: Receipt, awaited: str) -> None:
        for build, folder in self._folders.items():
            shards = {build.tensors[name].file for name in receipt.written[build.name].shares}
            self._unflushed.update(folder / shard for shard in shards)
        if awaited <= self._passed:
            self._confirmed.append(receipt)
        else:
            self._held.append((awaited, receipt))

    def note_passed(self, shard: str) -> None:
        """It stands for every shard before it too."""
        self._passed = shard
        self._confirmed += [receipt for awaited, receipt in self._held if awaited <= shard]
        self._held = [(awaited, receipt) for awaited, receipt in self._held if awaited > shard]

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

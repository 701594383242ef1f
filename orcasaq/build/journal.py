"""The record of an unfinished job: whose it is, and which units are safely on disk."""

import fcntl
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..errors import OrcaError

JOURNAL = ".orcasaq-journal"


class Journal:
    """One JSON value a line: the job, then batches of finished units. Holding it open locks the folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL
        self._file = self.path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise OrcaError(f"another process is already converting into {folder}") from None
        self.job: dict[str, Any] | None = None
        self.done: set[str] = set()
        self.checksums: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
        self._file.seek(0)
        whole = 0
        for line in self._file.readall().splitlines(keepends=True):
            try:
                record = dict(json.loads(line if line.endswith(b"\n") else b""))
            except (ValueError, TypeError):  # Torn by a kill or a full disk.
                break
            self._apply(record)
            whole += len(line)
        self._file.truncate(whole)

    def begin(self, job: dict[str, Any]) -> None:
        self._file.truncate(0)
        self.done.clear()
        self.checksums.clear()
        self._append({"job": job})

    def record(self, units: dict[str, dict[str, dict[str, int]]]) -> None:
        self._append({"units": units})

    def close(self) -> None:
        if self.job is None:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def finish(self) -> None:
        self.job = None

    def _append(self, record: dict[str, Any]) -> None:
        line = json.dumps(record).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]
        os.fsync(self._file.fileno())
        self._apply(record)

    def _apply(self, record: dict[str, Any]) -> None:
        self.job = record.get("job", self.job)
        for unit, builds in record.get("units", {}).items():
            self.done.add(unit)
            for bits, shares in builds.items():
                for name, share in shares.items():
                    self.checksums[bits][name] ^= share

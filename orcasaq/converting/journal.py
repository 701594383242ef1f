"""The record of an unfinished job: whose it is, and which work is safely on disk."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..artifact.manifest import Coverage
from ..artifact.naming import JOURNAL
from ..disk import sync, try_to_lock
from ..errors import OrcaError
from ..formats.checksums import Checksums
from ..verifying.survey import Survey


@dataclass
class Receipt:
    """What one chunk or one calibrated layer read and wrote, or what was in a shard that passed its hash."""

    key: str
    written: dict[str, Checksums]  # By build.
    source_bytes: int = 0
    inputs_crc: int = 0
    survey: Survey = field(default_factory=Survey)
    coverage: Coverage | None = None
    importance_crc: int = 0
    ledger: str = ""  # In hexadecimal.


class Journal:
    """Lines of JSON: the job's description, then receipts. Holding it open locks the folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / JOURNAL
        self._file = self.path.open("a+b", buffering=0)
        if not try_to_lock(self._file.fileno()):
            self._file.close()
            raise OrcaError(f"another process is already converting into {folder}")
        self.job: dict[str, Any] | None = None
        self._earlier: dict[str, bytes] = {}  # Left as text, which takes a tenth of the memory.
        self._load()

    @property
    def has_earlier_work(self) -> bool:
        return bool(self._earlier)

    def earlier_receipt(self, key: str) -> Receipt | None:
        """What an earlier run recorded. The source and the output may both have changed since."""
        line = self._earlier.get(key)
        return _receipt_format().validate_json(line) if line else None

    def begin(self, job: dict[str, Any]) -> None:
        """A later description replaces an earlier one."""
        self._append(json.dumps({"job": job}).encode() + b"\n")
        self.job = job

    def record(self, receipts: Iterable[Receipt]) -> None:
        self._append(b"".join(_receipt_format().dump_json(receipt) + b"\n" for receipt in receipts))

    def forget(self) -> None:
        """As if no job had begun."""
        self._file.truncate(0)
        self.job = None
        self._earlier = {}

    def finish(self) -> None:
        self.job = None

    def close(self) -> None:
        if self.job is None:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _load(self) -> None:
        self._file.seek(0)
        whole_bytes = 0
        for line in self._file.readall().splitlines(keepends=True):
            record = _parse(line)
            if record is None:
                break
            self.job = record.get("job", self.job)
            if "key" in record:
                self._earlier[record["key"]] = line
            whole_bytes += len(line)
        self._file.truncate(whole_bytes)

    def _append(self, lines: bytes) -> None:
        while lines:
            count = self._file.write(lines)
            lines = lines[count:]
        sync(self._file.fileno())


def _parse(line: bytes) -> dict[str, Any] | None:
    """None for a line that a kill or a full disk tore."""
    try:
        return dict(json.loads(line)) if line.endswith(b"\n") else None
    except ValueError, TypeError:
        return None


@cache
def _receipt_format() -> TypeAdapter[Receipt]:
    return TypeAdapter(Receipt)

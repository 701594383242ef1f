"""orcasaq.json: where a build came from, and its checksums."""

import json
from pathlib import Path
from typing import Any, Literal

from zlib_ng import zlib_ng

from ..documents import Record, json_bytes, parse_json, validate
from ..errors import OrcaError
from ..results import BuildSummary
from ..rounding.methods import Rounding
from .naming import build_label, width_name

MANIFEST = "orcasaq.json"
FORMAT = 2
CALIBRATION_TOKENS = 32768
CALIBRATION_WINDOW = 512


class SourceRecord(Record):
    """Which release. The name and revision are for people; the digests decide."""

    name: str
    revision: str | None
    fingerprint: str  # Of names, shapes and samples.
    config: str
    checksum: str | None = None  # Of every byte of every tensor. Format 1 has none.

    def is_same_release(self, other: SourceRecord) -> bool:
        checksums = {self.checksum, other.checksum} - {None}
        return self.fingerprint == other.fingerprint and self.config == other.config and len(checksums) <= 1


class CalibrationText(Record):
    name: str
    sha256: str
    tokens: int
    max_tokens: int = CALIBRATION_TOKENS
    window: int = CALIBRATION_WINDOW


class Coverage(Record):
    """How many calibration tokens a layer's experts saw, for each column of their widest projection."""

    layer: int
    tokens_per_column: float  # The median expert's.
    fewest_tokens_per_column: float
    unreached_experts: int


class Settings(Record):
    """Everything but the source that decides a build's bytes."""

    orcasaq: str  # The version.
    bits: int
    policy: dict[str, Any]
    rounding: Rounding
    calibration: CalibrationText | None
    family: dict[str, Any] | None  # None for the built-in one.
    target: str | None = None  # The build's name, if it was made for a Mac or a size.
    dtype: Literal["F16", "BF16"] | None = None  # The 16-bit type, if another than the release's was asked for.
    mtp: bool = True  # False if multi-token prediction layers were left out on request.

    @property
    def name(self) -> str:
        return self.target or width_name(self.bits)

    @property
    def label(self) -> str:
        return build_label(self.name)


class RuntimeRecord(Record):
    """A runtime that knew the model, and what it made of the build."""

    name: str
    version: str
    loads: bool


class FileRecord(Record):
    bytes: int
    crc32: str


class Manifest(Settings):
    """What a finished build says of itself."""

    format: int = FORMAT
    source: SourceRecord
    license: dict[str, str]
    runtime: str | None  # The one that was seen to load it, if one was.
    checked: list[RuntimeRecord] = []
    dropped: dict[str, int]
    summary: BuildSummary
    coverage: list[Coverage] = []  # Of the layers whose experts were calibrated.
    files: dict[str, FileRecord]
    tensors: dict[str, str]  # Each one's CRC-32.
    crc32: str = ""  # Of all the rest, as it was written. It also ties an evaluation to its build.

    def to_bytes(self) -> bytes:
        document = {"format": self.format} | self.model_dump()
        document["crc32"] = _own_crc(document)
        return json_bytes(document)


def read_manifest(folder: Path) -> Manifest | None:
    """None for a build that another tool made."""
    path = folder / MANIFEST
    return parse_manifest(path.read_bytes(), path) if path.exists() else None


def parse_manifest(data: bytes, path: Path | str) -> Manifest:
    document = parse_json(data, path)
    refuse_newer_format(document, FORMAT, path)
    if document.get("crc32") != _own_crc(document):
        raise OrcaError(f"{path} is damaged or was edited: its own checksum is wrong")
    manifest = validate(document, Manifest, str(path))
    if manifest.format == 1:
        # It named a runtime whether or not one was tried, and the rounding that was asked for.
        return manifest.model_copy(update={"runtime": None, "rounding": manifest.rounding.in_format_1(manifest.bits)})
    return manifest


def refuse_newer_format(document: dict[str, Any], newest: int, path: Path | str) -> None:
    found = document.get("format")
    if type(found) is int and found > newest:
        raise OrcaError(f"{path} has format {found}; upgrade OrcaSAQ to read it")


def crc_text(crc: int) -> str:
    return f"{crc:08x}"


def _own_crc(document: dict[str, Any]) -> str:
    rest = {key: value for key, value in document.items() if key != "crc32"}
    return crc_text(zlib_ng.crc32(json.dumps(rest, sort_keys=True).encode()))

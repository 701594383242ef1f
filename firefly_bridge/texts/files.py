"""The samples in one file. Its suffix says which form it has."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from orcasaq.documents import parse_json
from orcasaq.errors import OrcaError, some

from .samples import KEYS, Sample, parse_sample, plain

MAX_FILE_BYTES = 100_000_000
MAX_PARQUET_BYTES = 2_000_000_000  # Only its first MAX_FILE_BYTES of text are read.
MAX_WINDOW = 1 << 20
SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_PARQUET_ROWS_AT_ONCE = 1024


class Contents(NamedTuple):
    samples: list[Sample]
    max_length: int | None = None  # From Firefly's .json.


def refuse_too_large(name: object, suffix: str, nbytes: int) -> None:
    limit = MAX_PARQUET_BYTES if suffix.lower() == ".parquet" else MAX_FILE_BYTES
    if nbytes > limit:
        raise OrcaError(f"{name} is over the limit of {limit:,} bytes; a small part of it is enough")


def read_file(path: Path) -> Contents:
    suffix = path.suffix.lower()
    refuse_too_large(path, suffix, path.stat().st_size)
    if suffix == ".parquet":
        return Contents(list(_parquet_samples(path)))
    if suffix in (".gz", ".zst", ".zip", ".xz", ".bz2"):
        raise OrcaError(f"{path} is compressed: unpack it first")
    text = _read_utf8(path)
    if suffix in (".jsonl", ".ndjson"):
        return Contents(list(_line_samples(text, path)))
    if suffix in (".csv", ".tsv"):
        return Contents(list(_table_samples(text, path)))
    if suffix == ".json":
        if _is_json_lines(text):  # As `datasets` saves a .json.
            return Contents(list(_line_samples(text, path)))
        return _json_contents(parse_json(text, path, (dict, list)), path)
    return Contents([text.strip()])


def _read_utf8(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise OrcaError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from error
    if "\0" in text:
        raise OrcaError(f"{path} is not UTF-8 text (it holds NUL bytes): save it as UTF-8")
    return text


def _is_json_lines(text: str) -> bool:
    return bool(re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text))


def _line_samples(text: str, path: Path) -> Iterator[Sample]:
    # Not splitlines, which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            yield parse_sample(parse_json(line, place, object), place)


def _json_contents(document: dict[str, Any] | list[Any], path: Path) -> Contents:
    if isinstance(document, dict) and not KEYS.isdisjoint(document):  # One sample.
        return Contents([parse_sample(document, str(path))])
    items = document.get("texts", document.get("chat")) if isinstance(document, dict) else document
    if not isinstance(items, list):
        raise OrcaError(f'{path} must be a list of samples, or an object with a "texts" or "chat" list')
    if items and all(isinstance(item, dict) and ("role" in item or "from" in item) for item in items):  # One chat.
        items = [items]
    length = document.get("max_length") if isinstance(document, dict) else None
    if length is not None and (type(length) is not int or not 0 < length <= MAX_WINDOW):
        raise OrcaError(f"{path}: max_length must be a whole number from 1 to {MAX_WINDOW}, not {length!r}")
    return Contents([parse_sample(item, f"{path}, item {number}") for number, item in enumerate(items, 1)], length)


def _table_samples(text: str, path: Path) -> Iterator[Sample]:
    """Spreadsheets separate cells with commas, semicolons or tabs. The first line names the columns."""
    text = text.lstrip("\n")
    heading = text.partition("\n")[0]
    separator = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=heading.count)
    csv.field_size_limit(MAX_FILE_BYTES)
    rows = csv.DictReader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
    if separator == "\t" and not _has_sound_quotes(text):  # Tabs need none, and many writers use none.
        rows = csv.DictReader(io.StringIO(text), delimiter=separator, quoting=csv.QUOTE_NONE)
    try:
        columns = _wanted_columns(list(rows.fieldnames or ()), path)
        for row in rows:
            place = f"{path}, line {rows.line_num}"
            if any(row.get(None) or ()):
                raise OrcaError(f"{place} has more cells than the heading: put quotes around a text with {separator!r}")
            yield parse_sample({column: row[column] for column in columns}, place)
    except csv.Error as error:
        raise OrcaError(f"{path}, line {rows.line_num}: not valid CSV: {error}") from error


def _has_sound_quotes(text: str) -> bool:
    try:
        list(csv.reader(io.StringIO(text), delimiter="\t", strict=True))
    except csv.Error:
        return False
    return True


def _parquet_samples(path: Path) -> Iterator[Sample]:
    import pyarrow
    from pyarrow import parquet

    characters = 0
    number = 0
    try:
        with parquet.ParquetFile(path) as file:
            columns = _wanted_columns(file.schema_arrow.names, path)
            for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=columns):
                for record in batch.to_pylist():
                    number += 1
                    sample = parse_sample(record, f"{path}, row {number}")
                    yield sample
                    characters += len(plain(sample))
                    if characters > MAX_FILE_BYTES:
                        return
    except pyarrow.ArrowException as error:
        raise OrcaError(f"{path} is not a readable parquet file: {error}") from error


def _wanted_columns(names: list[str], path: Path) -> list[str]:
    wanted = [name for name in names if name.strip().lower() in KEYS]
    with suppress(OrcaError):
        parse_sample({name: [{"role": "user"}] for name in wanted}, "")
        return wanted
    raise OrcaError(
        f"{path} has the columns {some(map(repr, names), 6) or '(none)'}. "
        'It needs "text", "messages" or "conversations", or "prompt" and "completion"'
    )

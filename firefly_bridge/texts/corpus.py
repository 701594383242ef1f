"""Reading a file of text: plain, JSON lines, or Firefly's JSON."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from orcasaq.documents import digest, parse_json
from orcasaq.errors import OrcaError

CALIBRATION = Path(__file__).with_name("calibration.jsonl")
EVALUATION = Path(__file__).with_name("evaluation.jsonl")
BUILT_IN = "built-in"  # The name of either.
MAX_FILE_BYTES = 100_000_000
_MAX_LENGTH = 32768
_SHORT_SENTENCE = 30  # Characters. Unrelated texts share such ones by accident.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Chat(NamedTuple):
    """One exchange."""

    user: str
    assistant: str


Sample = str | Chat


class Corpus(NamedTuple):
    """A file's samples, before any tokenizer has seen them."""

    name: str  # It is published, so it is never a path.
    sha256: str  # Of the text, however it was saved.
    samples: list[Sample]
    max_length: int | None = None  # From Firefly's .json.


def read_corpus(file: str | Path) -> Corpus:
    """The suffix says which form the file has. Blank samples are left out."""
    path = Path(file).expanduser()
    text = _read_utf8(path)
    suffix = path.suffix.lower()
    max_length = None
    if suffix in (".jsonl", ".ndjson"):
        samples = _parse_lines(text, path)
    elif suffix == ".json":
        document = parse_json(text, path, (dict, list))
        samples = _listed_samples(document, path)
        max_length = _max_length(document, path)
    else:
        samples = [text.strip()]

    samples = [sample for sample in samples if plain(sample).strip()]
    if not samples:
        raise OrcaError(f"{path} holds no text")
    name = BUILT_IN if path in (CALIBRATION, EVALUATION) else path.name
    contents = [plain(sample).strip() for sample in samples]
    return Corpus(name, digest([max_length, contents]), samples, max_length)


def plain(sample: Sample) -> str:
    """A sample's text, with no chat template."""
    return sample if isinstance(sample, str) else "\n".join(sample)


def overlap(first: Corpus, second: Corpus) -> bool:
    """Whether over a tenth of the second's sentences are in the first. Boilerplate alone stays under that."""
    if first.sha256 == second.sha256:
        return True
    sentences = _sentences(second)
    shared = sentences & _sentences(first)
    return len(shared) > len(sentences) / 10


def _sentences(corpus: Corpus) -> set[str]:
    sentences = set()
    for sample in corpus.samples:
        for sentence in re.split(r"[.\n]", plain(sample)):
            if len(sentence) > _SHORT_SENTENCE:
                sentences.add(sentence.strip())
    return sentences


def _read_utf8(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OrcaError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes; a small part of it is enough")
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise OrcaError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from error
    if "\0" in text:
        raise OrcaError(f"{path} is not UTF-8 text (it holds NUL bytes): save it as UTF-8")
    return text


def _parse_lines(text: str, path: Path) -> list[Sample]:
    samples = []
    # Not splitlines, which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            samples.append(_sample(parse_json(line, place, object), place))
    return samples


def _listed_samples(document: dict[str, Any] | list[Any], path: Path) -> list[Sample]:
    items = document.get("texts", document.get("chat")) if isinstance(document, dict) else document
    if not isinstance(items, list):
        raise OrcaError(f'{path} must be a list of texts, or an object with a "texts" or "chat" list')
    return [_sample(item, f"{path}, item {number}") for number, item in enumerate(items, 1)]


def _max_length(document: dict[str, Any] | list[Any], path: Path) -> int | None:
    length = document.get("max_length") if isinstance(document, dict) else None
    if length is None:
        return None
    if type(length) is not int or not 0 < length <= _MAX_LENGTH:
        raise OrcaError(f"{path}: max_length must be a whole number from 1 to {_MAX_LENGTH}, not {length!r}")
    return length


def _sample(item: Any, place: str) -> Sample:
    if _SURROGATE.search(json.dumps(item, ensure_ascii=False)):
        raise OrcaError(f"{place} holds half of a character (a lone surrogate)")
    match item:
        case str(text) | {"text": str(text)}:
            return text
        case {"user": str(user), "assistant": str(assistant)}:
            return Chat(user, assistant)
    raise OrcaError(f'{place} must be a string, or an object with "text", or with "user" and "assistant"')

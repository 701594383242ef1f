"""Reading text, and cutting it into batches of tokens."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch

from orcasaq.documents import digest, parse_json
from orcasaq.errors import OrcaError

CALIBRATION = Path(__file__).with_name("calibration.jsonl")
EVALUATION = Path(__file__).with_name("evaluation.jsonl")
MAX_FILE_BYTES = 100_000_000
BATCH_TOKENS = 2048
_PASSAGE_CHARACTERS = 20_000


class Chat(NamedTuple):
    user: str
    assistant: str


class Corpus(NamedTuple):
    name: str
    sha256: str  # Of the text, however it was saved.
    samples: list[str | Chat]
    max_length: int | None = None  # From Firefly's .json.


class Window(NamedTuple):
    ids: list[int]
    first_scored: int = 1


class Batch(NamedTuple):
    ids: torch.Tensor
    attended: torch.Tensor
    mask: torch.Tensor  # The positions that count. It differs from `attended` only if padding is included.
    scored: torch.Tensor  # The tokens that count toward perplexity.

    def inputs(self, device: torch.device, copies: int = 1) -> dict[str, Any]:
        ids, attended = (values.repeat(copies, 1).to(device) for values in (self.ids, self.attended.long()))
        return {"input_ids": ids, "attention_mask": attended, "use_cache": False}


def read_corpus(file: str | Path) -> Corpus:
    path = Path(file).expanduser()
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OrcaError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes; a small part of it is enough")
    max_length = None
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise OrcaError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from error
    if "\0" in text:
        raise OrcaError(f"{path} is not UTF-8 text (it holds NUL bytes): save it as UTF-8")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        lines = {f"{path}, line {n}": line for n, line in enumerate(text.split("\n"), 1) if line.strip()}
        samples = [_sample(parse_json(line, place, object), place) for place, line in lines.items()]
    elif path.suffix.lower() == ".json":
        items = parse_json(text, path, (dict, list))
        if isinstance(items, dict):
            max_length = items.get("max_length")
            items = items.get("texts", items.get("chat"))
        if not isinstance(items, list):
            raise OrcaError(f'{path} must be a list of texts, or an object with a "texts" or "chat" list')
        if max_length is not None and not (type(max_length) is int and 0 < max_length <= 32768):
            raise OrcaError(f"{path}: max_length must be a whole number from 1 to 32768, not {max_length!r}")
        samples = [_sample(item, f"{path}, item {n}") for n, item in enumerate(items, 1)]
    else:
        samples = [text.strip()]
    samples = [sample for sample in samples if plain(sample).strip()]
    if not samples:
        raise OrcaError(f"{path} holds no text")
    name = "built-in" if path in (CALIBRATION, EVALUATION) else path.name
    return Corpus(name, digest([max_length, [plain(sample).strip() for sample in samples]]), samples, max_length)


def cut_windows(corpus: Corpus, tokenizer: Any, length: int, max_tokens: int) -> list[Window]:
    """Up to `max_tokens` in windows of at most `length`, taking from every passage before taking more from any."""
    if max_tokens < 2:
        raise OrcaError(f"at least 2 tokens are needed, not {max_tokens}")
    texts = list(map(plain, corpus.samples))
    passages = [text[n : n + _PASSAGE_CHARACTERS] for text in texts for n in range(0, len(text), _PASSAGE_CHARACTERS)]
    opening = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
    room = max(1, min(length, corpus.max_length or length) - len(opening))
    # Only as much is tokenized as could be used, spread evenly. The built-in texts are mixed already.
    wanted = min(len(passages), -(-max_tokens // room))
    spread = [n * len(passages) // wanted for n in range(wanted) if corpus.name != "built-in"]
    per_passage, tokens = [], 0
    for count, index in enumerate(dict.fromkeys([*spread, *range(len(passages))])):
        if count >= wanted and tokens >= max_tokens:
            break
        ids = tokenizer(passages[index], add_special_tokens=False).input_ids
        per_passage.append([opening + ids[n : n + room] for n in range(0, len(ids), room)])
        tokens += len(ids)
    windows, left = [], max_tokens
    for ids in (ids for turn in zip_longest(*per_passage) for ids in turn if ids):
        if len(ids[:left]) > 1:
            windows.append(Window(ids[:left]))
            left -= len(windows[-1].ids)
    if not windows:
        raise OrcaError(f"{corpus.name} has no text of two tokens or more")
    return windows


def make_batches(
    windows: Iterable[Window], pad: int = 0, width: int | None = None, count_padding: bool = False, left: bool = False
) -> list[Batch]:
    """Padded to `width`, in order; or else to the longest in each batch, longest first."""
    ordered = list(windows) if width else sorted(windows, key=lambda window: -len(window.ids))
    batches = []
    while ordered:
        longest = width or len(ordered[0].ids)
        rows = max(1, BATCH_TOKENS // longest)
        chosen, ordered = ordered[:rows], ordered[rows:]
        ids = torch.tensor([window.ids + [pad] * (longest - len(window.ids)) for window in chosen])
        attended = torch.arange(longest) < torch.tensor([[len(window.ids)] for window in chosen])
        scored = attended & (torch.arange(longest) >= torch.tensor([[window.first_scored] for window in chosen]))
        if left:
            shifted = (torch.arange(longest) + attended.sum(1, keepdim=True)) % longest
            ids, attended, scored = (values.gather(1, shifted) for values in (ids, attended, scored))
        batches.append(Batch(ids, attended, attended | count_padding, scored))
    return batches


def plain(sample: str | Chat) -> str:
    return sample if isinstance(sample, str) else "\n".join(sample)


def overlap(first: Corpus, second: Corpus) -> bool:
    """Whether over a tenth of the second's sentences are in the first. Boilerplate alone stays under that."""
    ours, theirs = (
        {part.strip() for sample in corpus.samples for part in re.split(r"[.\n]", plain(sample)) if len(part) > 30}
        for corpus in (first, second)
    )
    return first.sha256 == second.sha256 or len(ours & theirs) > len(theirs) / 10


def count_tokens(batches: Sequence[Batch]) -> int:
    return sum(int(batch.mask.sum()) for batch in batches)


def _sample(item: Any, place: str) -> str | Chat:
    if re.search("[\ud800-\udfff]", json.dumps(item, ensure_ascii=False)):
        raise OrcaError(f"{place} holds half of a character (a lone surrogate)")
    match item:
        case str(text) | {"text": str(text)}:
            return text
        case {"user": str(user), "assistant": str(assistant)}:
            return Chat(user, assistant)
    raise OrcaError(f'{place} must be a string, or an object with "text", or with "user" and "assistant"')

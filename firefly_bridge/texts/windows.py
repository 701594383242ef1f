"""Cutting a corpus into windows of tokens, taken from all over it."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from orcasaq.errors import OrcaError

from .corpus import BUILT_IN, Corpus
from .files import MAX_WINDOW
from .samples import Chat

# Long samples are cut up, so that only what is used gets tokenized. A passage still fills several windows.
_PASSAGE_CHARACTERS = 20_000
_PASSAGE_CHARACTERS_A_TOKEN = 20

Ids = list[int]


class Window(NamedTuple):
    """Tokens that the model sees together, with nothing before them."""

    ids: Ids
    first_scored: int = 1  # Earlier tokens don't count toward perplexity.


def cut_windows(corpus: Corpus, tokenizer: Any, length: int, max_tokens: int) -> list[Window]:
    """Up to `max_tokens` in windows of at most `length`, taking from every passage before taking more from any."""
    if max_tokens < 2:
        raise OrcaError(f"at least 2 tokens are needed, not {max_tokens}")
    if not 2 <= length <= MAX_WINDOW:
        raise OrcaError(f"a window holds 2 to {MAX_WINDOW:,} tokens, not {length}")
    opening = _opening(tokenizer)
    longest = min(length, corpus.max_length or length)
    room = max(1, longest - len(opening))
    passages = _tokenize_enough(corpus, tokenizer, room, max_tokens)

    windows = []
    tokens_left = max_tokens
    for piece in _in_turns(passages, room):
        ids = (opening + piece)[:tokens_left]
        if len(ids) > 1:  # One token alone predicts nothing.
            windows.append(Window(ids))
            tokens_left -= len(ids)
    if not windows:
        raise OrcaError(f"{corpus.name} has no text of two tokens or more")
    return windows


def _opening(tokenizer: Any) -> Ids:
    """The BOS token, if the tokenizer starts every text with it."""
    first = tokenizer("").input_ids[:1]
    return first if first == [tokenizer.bos_token_id] else []


def _tokenize_enough(corpus: Corpus, tokenizer: Any, room: int, max_tokens: int) -> list[Ids]:
    """A passage for each window that is wanted, spread evenly, and then others if those fall short."""
    passages = _passages(corpus, max(_PASSAGE_CHARACTERS, _PASSAGE_CHARACTERS_A_TOKEN * room))
    wanted = min(len(passages), math.ceil(max_tokens / room))
    spread = []
    if corpus.name != BUILT_IN:  # Those are mixed already.
        spread = [number * len(passages) // wanted for number in range(wanted)]
    order = dict.fromkeys([*spread, *range(len(passages))])

    tokenized: list[Ids] = []
    tokens = 0
    for number in order:
        if len(tokenized) >= wanted and tokens >= max_tokens:
            break
        ids = _tokenize(passages[number], tokenizer)
        tokenized.append(ids)
        tokens += len(ids)
    return tokenized


def _passages(corpus: Corpus, characters: int) -> list[str | Chat]:
    passages: list[str | Chat] = []
    for sample in corpus.samples:
        if isinstance(sample, Chat):
            passages.append(sample)
        else:
            passages += [sample[start : start + characters] for start in range(0, len(sample), characters)]
    return passages


def _tokenize(passage: str | Chat, tokenizer: Any) -> Ids:
    """Without the opening that each window gets, which a chat's template may write too."""
    if isinstance(passage, str):
        return tokenizer(passage, add_special_tokens=False).input_ids
    ids = tokenizer(passage.rendered(tokenizer), add_special_tokens=False).input_ids
    return ids[1:] if ids[:1] == _opening(tokenizer) else ids


def _in_turns(passages: list[Ids], room: int) -> Iterator[Ids]:
    """The first `room` tokens of every passage, then the next of every passage that has more, and so on."""
    by_passage = []
    for ids in passages:
        by_passage.append([ids[start : start + room] for start in range(0, len(ids), room)])
    for turn in zip_longest(*by_passage):
        yield from filter(None, turn)

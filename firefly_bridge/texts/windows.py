"""Cutting a corpus into windows of tokens, taken from all over it."""

import math
import random
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from orcasaq.errors import OrcaError

from .corpus import BUILT_IN, Corpus
from .files import MAX_WINDOW
from .samples import Chat

# Long samples are cut up, so that only what is used gets tokenized.
_PASSAGE_CHARACTERS = 20_000
_CHARACTERS_A_TOKEN = 8  # With a margin, so that a passage fills its window.
_MANY_TOKENS = 32768  # Beyond this, passages are no longer than a window needs.
_LONG_WINDOW = 1024  # Few samples fill a longer one, so they are joined.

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
    opening = opening_of(tokenizer)
    longest = min(length, corpus.max_length or length)
    room = max(1, longest - len(opening))
    passages = _pieces_of_enough(corpus, tokenizer, room, max_tokens)
    pieces = _joined(passages, room, tokenizer.eos_token_id) if room > _LONG_WINDOW else _in_turns(passages)

    windows = []
    tokens_left = max_tokens
    for piece in pieces:
        ids = (opening + piece)[:tokens_left]
        if len(ids) > 1:  # One token alone predicts nothing.
            windows.append(Window(ids))
            tokens_left -= len(ids)
    if not windows:
        raise OrcaError(f"{corpus.name} has no text of two tokens or more")
    return windows


def opening_of(tokenizer: Any) -> Ids:
    """The BOS token, if the tokenizer starts every text with it."""
    first = tokenizer("").input_ids[:1]
    return first if first == [tokenizer.bos_token_id] else []


def _pieces_of_enough(corpus: Corpus, tokenizer: Any, room: int, max_tokens: int) -> list[list[Ids]]:
    """A passage for each window that is wanted, and then others if those fall short. Each is cut into pieces."""
    characters = _CHARACTERS_A_TOKEN * room
    passages = _passages(corpus, characters if max_tokens > _MANY_TOKENS else max(characters, _PASSAGE_CHARACTERS))
    wanted = min(len(passages), math.ceil(max_tokens / room))
    is_built_in = corpus.name == BUILT_IN  # Its kinds are mixed already.
    in_chats: set[tuple[int, ...]] = set()
    by_passage: list[list[Ids]] = []
    tokens = 0
    for number in range(len(passages)) if is_built_in else _from_all_over(len(passages), wanted):
        if len(by_passage) >= wanted and tokens >= max_tokens:
            break
        ids = _tokenize(passages[number], tokenizer, is_built_in)
        pieces = [ids[start : start + room] for start in range(0, len(ids), room)]
        if isinstance(passages[number], Chat):  # Or a system prompt that they share would be all that is seen.
            pieces = [piece for piece in pieces if tuple(piece) not in in_chats]
            in_chats.update(map(tuple, pieces))
        by_passage.append(pieces)
        tokens += sum(map(len, pieces))
    return by_passage


def _from_all_over(count: int, wanted: int) -> list[int]:
    """Every number under `count`: `wanted` of them evenly spread, and then the rest shuffled."""
    spread = [number * count // wanted for number in range(wanted)]
    rest = sorted(set(range(count)).difference(spread))
    random.Random(0).shuffle(rest)
    return spread + rest


def _passages(corpus: Corpus, characters: int) -> list[str | Chat]:
    passages: list[str | Chat] = []
    for sample in corpus.samples:
        if isinstance(sample, Chat):
            passages.append(sample)
        else:
            passages += [sample[start : start + characters] for start in range(0, len(sample), characters)]
    return passages


def _tokenize(passage: str | Chat, tokenizer: Any, is_built_in: bool) -> Ids:
    """Without the opening that each window gets, which a chat's template may write too."""
    if isinstance(passage, str):
        return tokenizer(passage, add_special_tokens=False).input_ids
    ids = tokenizer(passage.rendered(tokenizer, or_plain=is_built_in), add_special_tokens=False).input_ids
    return ids[1:] if ids[:1] == opening_of(tokenizer) else ids


def _in_turns(passages: list[list[Ids]]) -> Iterator[Ids]:
    """The first piece of every passage, then the next of every passage that has more, and so on."""
    for turn in zip_longest(*passages):
        yield from filter(None, turn)


def _joined(passages: list[list[Ids]], room: int, separator: int | None) -> Iterator[Ids]:
    """Full windows. A short piece is followed by the next, after the token that ends a text."""
    short: Ids = []
    for piece in _in_turns(passages):
        if len(piece) == room:
            yield piece
            continue
        short += piece if separator is None else [*piece, separator]
        if len(short) >= room:
            yield short[:room]
            short = short[room:]
    yield short

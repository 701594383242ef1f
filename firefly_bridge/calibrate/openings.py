"""More first tokens than a text has.

Attention rests on a text's first token, which a few experts give a massive activation. If rounding loses that, all of
the text goes wrong. A model with no BOS token must do it for any token, and a text has only one in each window.
"""

import random
from collections.abc import Sequence
from typing import Any

import torch

from ..running.runner import Runner
from ..texts import Batch, Chat, count_tokens, opening_of
from ..texts.samples import Message

_TOKENS_FOR_EACH = 64
_WEIGHT = 4.0
_USUAL_CHUNK = 64
_SHARE_THAT_OPEN_A_CHAT = 16


def opening_batches(text: Sequence[Batch], runner: Runner) -> list[Batch]:
    """Windows of one token: some that open a chat, and the rest from the text and the whole vocabulary in turn."""
    tokenizer = runner.tokenizer
    if opening_of(tokenizer):
        return []
    count = count_tokens(text) // _TOKENS_FOR_EACH
    in_text = torch.cat([batch.ids[batch.attended] for batch in text]).tolist()
    firsts = _opening_of_a_chat(tokenizer) * (count // _SHARE_THAT_OPEN_A_CHAT)
    choose = random.Random(0).choice
    for number in range(count - len(firsts)):
        firsts.append(choose(in_text if number % 2 else range(tokenizer.vocab_size)))
    batches = []
    # Mamba and linear attention pad each window to a chunk, and keep a state for it.
    chunk = max(_USUAL_CHUNK, runner.layout.source.setting("mamba_chunk_size", "chunk_size") or 0)
    rows = max(1, runner.budget.run_tokens // chunk)
    for start in range(0, count, rows):
        ids = torch.tensor(firsts[start : start + rows])[:, None]
        attended = torch.ones_like(ids, dtype=torch.bool)
        batches.append(Batch(ids, attended, mask=attended * _WEIGHT, scored=~attended))
    return batches


def _opening_of_a_chat(tokenizer: Any) -> list[int]:
    chat = Chat((Message("user", "Hello"),)).rendered(tokenizer, or_plain=True)
    return tokenizer(chat, add_special_tokens=False).input_ids[:1]

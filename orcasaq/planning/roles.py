"""What a module does in the model, told from its runtime path."""

import re
from typing import Literal

Role = Literal["attention", "routed", "shared", "dense", "router", "embedding", "head", "vision", "other"]
Projection = Literal["gate", "up", "down"]

# What FP8 releases mark, and so what is quantized in a source that has no marks.
LINEAR_ROLES: tuple[Role, ...] = ("attention", "routed", "shared", "dense")

PROJECTIONS: dict[str, Projection] = {
    **dict.fromkeys(("gate_proj", "w1", "gate_up_proj"), "gate"),
    **dict.fromkeys(("up_proj", "w3", "fc1"), "up"),
    **dict.fromkeys(("down_proj", "w2", "fc2"), "down"),
}

_ROLES: tuple[tuple[Role, str], ...] = (
    ("vision", r"(^|\.)(visual|vision_\w+|audio_\w+|\w*projector)\."),
    ("embedding", r"(embed_tokens|word_embeddings|tok_embeddings|embeddings|wte)$"),
    ("head", r"(^|\.)(lm_head|head)$"),
    ("routed", r"\.(switch_mlp|experts)\."),
    ("shared", r"\.shared?_(experts?|mlp)\."),
    ("other", r"\.indexer\.|conv|norm"),
    ("attention", r"\.(\w*attn|\w*attention)\."),
    ("router", r"\.(gate|router|shared_expert_gate)(\.|$)"),
    ("dense", rf"\.(mlps?|ffn|feed_forward)\.(\d+\.)?({'|'.join(PROJECTIONS)})$"),
)
# The language model's layers, not those of an encoder beside it.
LAYER = re.compile(r"^(?:(?:model|language_model|transformer|backbone|decoder|llm)\.)*layers\.(\d{1,9})\.")


def role_of(path: str) -> Role:
    return next((role for role, pattern in _ROLES if re.search(pattern, path)), "other")


def layer_of(path: str) -> int | None:
    match = LAYER.search(path)
    return int(match[1]) if match else None

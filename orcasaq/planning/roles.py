"""What a module does in the model, told from its runtime path."""

import re
from typing import Literal

Role = Literal["attention", "routed", "shared", "dense", "router", "embedding", "head", "vision", "other"]
Projection = Literal["gate", "up", "down"]

MLP_ROLES: tuple[Role, ...] = ("routed", "shared", "dense")
# What FP8 releases mark, and so what is quantized in a source that has no marks.
LINEAR_ROLES: tuple[Role, ...] = ("attention", *MLP_ROLES)

PROJECTIONS: dict[str, Projection] = {
    "gate_proj": "gate",
    "w1": "gate",
    "gate_up_proj": "gate",
    "up_proj": "up",
    "w3": "up",
    "fc1": "up",
    "down_proj": "down",
    "w2": "down",
    "fc2": "down",
}

# The first that matches decides.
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
    # Into and out of the narrower space that some models' experts work in. Every token passes through them.
    ("dense", r"\.(fc\d_latent|(pre|post)_expert|routed_expert_(up|down))_proj$"),
)
# The language model's layers, not those of an encoder beside it.
LAYER = re.compile(r"^(?:(?:model|language_model|transformer|backbone|decoder|llm)\.)*(?:layers|blocks)\.(\d{1,9})\.")


def role_of(path: str) -> Role:
    for role, pattern in _ROLES:
        if re.search(pattern, path):
            return role
    return "other"


def layer_of(path: str) -> int | None:
    match = LAYER.search(path)
    return int(match[1]) if match else None

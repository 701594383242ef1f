"""A release that stores a head although its config ties the head to the embedding.

transformers uses the stored head if the two differ, and the MLX runtimes never do. So the bytes decide.
"""

from typing import NamedTuple

from ..formats.safetensors import Span, Stored
from ..source.checkpoint import Checkpoint
from .roles import layer_of, role_of

TIE_KEY = "tie_word_embeddings"
_SAMPLES = 8
_SAMPLE_BYTES = 128 << 10


class StoredPair(NamedTuple):
    head: Stored
    embedding: Stored
    look_alike: bool  # By samples. A survey of the source settles it.


def find_stored_pair(source: Checkpoint) -> StoredPair | None:
    """Unless the config says, wherever it speaks of it, that they aren't tied."""
    flags = [source.config.get(TIE_KEY), source.text_config.get(TIE_KEY)]
    if False in flags and True not in flags:
        return None
    heads = []
    embeddings = []
    for name, tensor in source.tensors.items():
        name = name.removesuffix("_packed")
        if not name.endswith(".weight") or layer_of(name) is not None or "mtp" in name:
            continue
        role = role_of(name.removesuffix(".weight"))
        if role == "head":
            heads.append(tensor)
        elif role == "embedding":
            embeddings.append(tensor)
    for head in heads:
        for embedding in embeddings:
            if head.shape[:1] == embedding.shape[:1]:
                return StoredPair(head, embedding, _look_alike(source, head, embedding))
    return None


def _look_alike(source: Checkpoint, head: Stored, embedding: Stored) -> bool:
    is_stored_alike = (head.dtype, head.shape) == (embedding.dtype, embedding.shape)
    return is_stored_alike and source.read_all(_samples(head)) == source.read_all(_samples(embedding))


def _samples(tensor: Stored) -> list[Span]:
    """Spread evenly, from its first bytes to its last, where added tokens are."""
    length = min(_SAMPLE_BYTES, tensor.nbytes)
    room = tensor.nbytes - length
    starts = {tensor.start + room * number // (_SAMPLES - 1) for number in range(_SAMPLES)}
    return [Span(tensor.file, start, start + length) for start in sorted(starts) if length]

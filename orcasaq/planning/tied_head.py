"""A release that stores a head although its config ties the head to the embedding.

transformers uses the stored head if the two differ, and the MLX runtimes never do. So the bytes decide.
"""

from functools import lru_cache
from typing import NamedTuple

from ..formats.safetensors import Read, Span, Stored
from ..source.checkpoint import Checkpoint
from ..source.slabs import SLAB_BYTES
from .roles import layer_of, role_of

TIE_KEY = "tie_word_embeddings"
_SAMPLES = 8
_SAMPLE_BYTES = 128 << 10


class StoredPair(NamedTuple):
    head: Stored
    embedding: Stored
    look_alike: bool  # Of a streamed source, by samples. A survey settles it.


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
    store = source.store
    if (head.dtype, head.shape) != (embedding.dtype, embedding.shape):
        return False
    if store.local_path(head.file) and store.local_path(embedding.file):
        return _are_equal(store.read, head.span, embedding.span)
    return source.read_all(_samples(head)) == source.read_all(_samples(embedding))


@lru_cache(maxsize=1)  # A plan may arrange its source several times.
def _are_equal(read: Read, one: Span, other: Span) -> bool:
    parts = zip(one.cut(SLAB_BYTES), other.cut(SLAB_BYTES))
    return all(read(part) == read(its_like) for part, its_like in parts)


def _samples(tensor: Stored) -> list[Span]:
    """Spread evenly, from its first bytes to its last, where added tokens are."""
    length = min(_SAMPLE_BYTES, tensor.nbytes)
    room = tensor.nbytes - length
    starts = {tensor.start + room * number // (_SAMPLES - 1) for number in range(_SAMPLES)}
    return [Span(tensor.file, start, start + length) for start in sorted(starts) if length]

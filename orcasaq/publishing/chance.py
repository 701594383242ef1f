"""Keeping figures that mean nothing off the Hub. Any build is close to a source that only guesses."""

from typing import Any

from ..artifact.evaluation import Evaluation, is_chance
from ..documents import parse_json
from ..planning.roles import role_of
from ..source.checkpoint import CONFIG, INDEX
from ..source.headers import MAX_HEADER_BYTES, read_header
from ..source.store import Store, read_whole


def reason_to_withhold(evaluation: Evaluation, store: Store, prefix: str = "") -> str | None:
    """None if the figures may be shown. The build's files are those in `store` that start with `prefix`."""
    vocabulary_size = _declared_vocabulary(store, prefix) or _embedding_rows(store, prefix)
    if vocabulary_size is None:
        return "the size of its vocabulary is unknown, so nothing shows that the source predicts better than chance"
    if is_chance(evaluation.source_perplexity, vocabulary_size):
        return (
            "the source predicts no better than chance "
            f"(perplexity {evaluation.source_perplexity:,.0f}, with a vocabulary of {vocabulary_size:,})"
        )
    return None


def _declared_vocabulary(store: Store, prefix: str) -> int | None:
    config = _read_json(store, prefix + CONFIG)
    for section in (config.get("text_config"), config):
        size = section.get("vocab_size") if isinstance(section, dict) else None
        if type(size) is int and size > 0:
            return size
    return None


def _embedding_rows(store: Store, prefix: str) -> int | None:
    """Packing shortens rows, but leaves their number."""
    weight_map = _read_json(store, prefix + INDEX).get("weight_map", {})
    shards = {prefix + file for name, file in weight_map.items() if _is_embedding(name)}
    rows = []
    for shard in shards.intersection(store.files):
        for tensor in read_header(store, shard):
            if _is_embedding(tensor.name):
                rows.append(tensor.shape[0])
    return max(rows, default=None)  # A table of positions may have the same role.


def _is_embedding(name: str) -> bool:
    return name.endswith(".weight") and role_of(name.removesuffix(".weight")) == "embedding"


def _read_json(store: Store, file: str) -> dict[str, Any]:
    """Empty if someone has deleted the file from a repo."""
    if file not in store.files:
        return {}
    return parse_json(read_whole(store, file, MAX_HEADER_BYTES), f"{store.name}/{file}")

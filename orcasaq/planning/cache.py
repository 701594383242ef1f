"""The size of a model's KV cache. Full, latent, sliding and linear attention differ by orders of magnitude."""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from ..runtimes.process import ProbeFailure, ask_probe
from ..source.checkpoint import Checkpoint
from .layout import Layout

DEFAULT_CONTEXT = 32768
PROMPT_STEP = 2048  # The runtimes read a prompt in such steps, and a sliding window holds one beyond its own length.
_VALUE_BYTES = 2
_STATE_BYTES = 4  # A recurrent state is float32.


class Cache(NamedTuple):
    context: int  # In tokens.
    nbytes: int
    is_from_runtime: bool


class _Store(NamedTuple):
    """What one layer keeps, or one part of it."""

    fixed_bytes: float = 0
    token_bytes: float = 0
    window: int | None = None

    def nbytes(self, context: int) -> float:
        tokens = min(context, self.window + PROMPT_STEP) if self.window else context
        return self.fixed_bytes + tokens * self.token_bytes


def find_cache(layout: Layout, context: int | None) -> Cache:
    """As the runtime lays it out, or else as the config describes it."""
    if context is None:
        context = min(DEFAULT_CONTEXT, layout.source.setting("max_position_embeddings") or DEFAULT_CONTEXT)
    config = json.dumps(layout.inventory.runtime_config())
    for runtime in dict.fromkeys([layout.runtime, *layout.family.runtimes]):
        if stores := _ask(runtime, config):
            return Cache(context, _total(layout, stores, context), is_from_runtime=True)
    return cache_from_config(layout, context)


def cache_from_config(layout: Layout, context: int) -> Cache:
    """A layer of a kind that isn't known here counts as full attention, which takes the most."""
    source = layout.source
    kinds = source.text_config.get("layer_types")
    if not isinstance(kinds, list):
        kinds = ["full_attention"] * layout.depth
    stores = [_described_store(source, str(kind)) for kind in kinds[: layout.depth]]
    return Cache(context, _total(layout, stores, context), is_from_runtime=False)


def _total(layout: Layout, stores: list[_Store], context: int) -> int:
    kept = round(sum(store.nbytes(context) for store in stores))
    return kept + min(context, layout.family.prompt_tokens) * _expanded_token_bytes(layout)


def _expanded_token_bytes(layout: Layout) -> int:
    """Every head's keys and values, which a runtime may keep beside the latent ones to read a prompt faster."""
    values = 0
    for name, weight in layout.weights.items():
        if name.endswith("kv_b_proj.weight") and not layout.is_mtp(name):
            values += weight.shape[0]
    return values * _VALUE_BYTES


@lru_cache(maxsize=4)
def _ask(runtime: str, config: str) -> list[_Store]:
    """Empty if the runtime can't say."""
    try:
        answer: dict[str, Any] = ask_probe("cache", runtime=runtime, config=config)
    except ProbeFailure:
        return []
    return [_Store(*store) for store in answer.get("stores", ())]


def _described_store(source: Checkpoint, kind: str) -> _Store:
    heads = source.setting("num_attention_heads") or 1
    key_size = source.setting("head_dim") or (source.setting("hidden_size") or 0) // heads
    if "linear" in kind or "mamba" in kind:
        state_heads = source.setting("linear_num_value_heads", "mamba_n_heads") or heads
        state_size = source.setting("linear_value_head_dim") or 128
        return _Store(fixed_bytes=state_heads * state_size**2 * _STATE_BYTES)
    if latent_size := source.setting("kv_lora_rank"):
        values = latent_size + (source.setting("qk_rope_head_dim") or 0)
    else:
        value_size = source.setting("v_head_dim") or key_size
        values = (source.setting("num_key_value_heads") or heads) * (key_size + value_size)
    values += source.setting("index_head_dim") or 0
    window = None
    if "sliding" in kind or "chunked" in kind:
        window = source.setting("sliding_window", "attention_chunk_size")
    return _Store(token_bytes=values * _VALUE_BYTES, window=window)

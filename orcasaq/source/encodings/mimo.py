"""MiMo's two ways of storing attention in FP8. In both, the scale grid isn't that of the matrix's shape."""

import re
from typing import NamedTuple

from ...errors import OrcaError
from ...formats.dtypes import ceil_div
from ...formats.safetensors import Stored
from ..checkpoint import Checkpoint
from .scales import Block, BlockScales, HeadScales
from .weight import Weight

_FUSED_QKV = re.compile(r"model\.layers\.(?P<layer>\d{1,9})\.self_attn\.qkv_proj\.weight")


class _Heads(NamedTuple):
    """One layer's attention."""

    queries: int
    keys: int
    key_rows: int
    value_rows: int

    def rows_of_a_shard(self, shards: int) -> list[int]:
        """Of q, k and v."""
        queries = self.queries // shards
        keys = self.keys // shards
        return [queries * self.key_rows, keys * self.key_rows, keys * self.value_rows]


def per_head_weights(source: Checkpoint, scale_of: dict[str, Stored], block: Block) -> dict[str, Weight]:
    """The keys and values whose scale grids fit `HeadScales`, and don't fit plain blocks."""
    key_rows = source.setting("head_dim") or block.rows
    value_rows = source.setting("v_head_dim") or key_rows
    key_blocks = ceil_div(key_rows, block.rows)
    value_blocks = ceil_div(key_rows + value_rows, block.rows) - key_blocks
    weights = {}
    for key_name, key_scale in scale_of.items():
        value_name = key_name.replace(".k_proj.", ".v_proj.")
        if value_name == key_name or value_name not in scale_of:
            continue
        key = source.tensors[key_name]
        value = source.tensors[value_name]
        value_scale = scale_of[value_name]
        heads = key.shape[0] // key_rows
        across = ceil_div(key.shape[1], block.columns)
        fits_heads = (
            key_scale.shape == (heads * key_blocks, across)
            and value_scale.shape == (heads * value_blocks, across)
            and value.shape[0] == heads * value_rows
        )
        if fits_heads and key_scale.shape != block.grid_shape(key.shape):
            of_keys = HeadScales(key_scale, value_scale, block, key_blocks, value_blocks, key_rows, rows_before=0)
            of_values = of_keys._replace(head_rows=value_rows, rows_before=key_rows)
            weights[key_name] = Weight(key_name, key, key.dtype, of_keys)
            weights[value_name] = Weight(value_name, value, value.dtype, of_values)
    return weights


def sharded_qkv_weights(source: Checkpoint, scale_of: dict[str, Stored], block: Block) -> dict[str, Weight]:
    """qkv_proj as tensor-parallel shards end to end, each with its own q, k and v and its own scale grid."""
    heads_of = {}
    for name in scale_of:
        if (match := _FUSED_QKV.fullmatch(name)) and int(match["layer"]) < (source.depth or 0):
            heads_of[name] = _heads(source, int(match["layer"]))
    if not heads_of:
        return {}
    fitting = [_shard_counts(source.tensors[name], scale_of[name], heads, block) for name, heads in heads_of.items()]
    if not set.intersection(*fitting):
        first = source.tensors[next(iter(heads_of))]
        raise OrcaError(
            f"{first} and its scales fit no number of tensor-parallel shards, given the heads in config.json"
        )
    # Where a shard is a whole number of blocks, several counts fit. The runtime takes the largest.
    shards = max(set.intersection(*fitting))
    weights = {}
    for name, heads in heads_of.items():
        tensor = source.tensors[name]
        sizes = heads.rows_of_a_shard(shards)
        scales = BlockScales.of((shards, sum(sizes), tensor.shape[1]), scale_of[name], block)
        weights[name] = Weight(name, tensor, tensor.dtype, scales, row_order=_model_order(sizes, shards))
    return weights


def _heads(source: Checkpoint, layer: int) -> _Heads:
    pattern = source.text_config.get("hybrid_layer_pattern")
    prefix = "swa_" if isinstance(pattern, list) and any(pattern[layer : layer + 1]) else ""
    keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    return _Heads(*(source.setting(prefix + key, key) or 0 for key in keys))


def _shard_counts(tensor: Stored, scale: Stored, heads: _Heads, block: Block) -> set[int]:
    counts = set()
    for power in range(heads.keys.bit_length()):
        shards = 1 << power
        rows = sum(heads.rows_of_a_shard(shards))
        grid = (shards * ceil_div(rows, block.rows), ceil_div(tensor.shape[-1], block.columns))
        if tensor.shape[:-1] == (shards * rows,) and scale.shape == grid:
            counts.add(shards)
    return counts


def _model_order(sizes: list[int], shards: int) -> tuple[range, ...]:
    """Every shard's q, then every shard's k, then every shard's v."""
    runs = []
    for part, size in enumerate(sizes):
        for shard in range(shards):
            start = shard * sum(sizes) + sum(sizes[:part])
            runs.append(range(start, start + size))
    return tuple(runs)

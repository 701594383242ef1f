"""Rounding a slab without data. The converter and the audit both call this, so what is audited is what ships."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from . import kernels
from .formats import FLOATS, Encoded, Packed, Width, narrow, widen
from .planning.layout import Layout, Tensor
from .planning.roles import LAYER
from .source.headers import Stored
from .source.slabs import Slab
from .source.store import Read, Store

_LATENT_NORMS = {"q_b_proj": "q_a_layernorm", "kv_b_proj": "kv_a_layernorm", "unembed_out": "kv_a_layernorm"}
_READS_THE_STREAM = re.compile(r"([qkv]|qkv|[qfg]_a|[bg])_proj|kv_a_proj_with_mqa|query_key_value|in_proj\w*")
_MLP_NORMS = ("pre_feedforward_layernorm", "pre_mlp_layernorm", "post_attention_layernorm")
# Channels with a large gain also tend to be large before it, so this beats the square on KL.
_GAIN_EXPONENT = 3
_IMPORTANCE_FLOOR = 1e-3


class Gain(NamedTuple):
    """The norm whose output a matrix reads."""

    stored: Stored
    zero_centered: bool
    described: bool


def is_searched(base_bits: int) -> bool:
    """In a 2-bit build, searching even the wider matrices raised KL on each real model tried."""
    return base_bits > 2


def find_gain(layout: Layout, tensor: Tensor) -> Gain | None:
    name = tensor.sources[0]
    layer, leaf = LAYER.search(name), tensor.path.rpartition(".")[2]
    if not layer:
        return None
    prefix = name[: layer.end()]
    # LongCat has two blocks a layer, each with norms of its own.
    twin = re.match(r"(?:self_attn|mlps)(\.\d)\.", name[layer.end() :])
    suffixes = (f"{twin[1]}.weight",) if twin else (".weight", ".0.weight")
    if not any(f"{prefix}input_layernorm{suffix}" in layout.weights for suffix in suffixes):
        return None  # A post-norm block: its norms feed no matrix.
    if leaf in _LATENT_NORMS:
        candidates = [f"{name.rsplit('.', 2)[0]}.{_LATENT_NORMS[leaf]}.weight"]
    elif tensor.role == "attention" and _READS_THE_STREAM.fullmatch(leaf):
        candidates = [f"{prefix}input_layernorm{suffix}" for suffix in suffixes]
    elif tensor.projection in ("gate", "up"):
        candidates = [f"{prefix}{norm}{suffix}" for norm in _MLP_NORMS for suffix in suffixes]
    else:
        return None
    norm = next((layout.weights[name].stored for name in candidates if name in layout.weights), None)
    if norm is None or norm.shape != tensor.shape[-1:] or norm.dtype not in FLOATS:
        return None
    return Gain(norm, layout.family.zero_centered_norms, bool(layout.family.model_types))


@lru_cache(maxsize=64)
def importance(store: Store, gain: Gain | None, columns: int) -> np.ndarray:
    """How much each column's error counts, with a mean near 1."""
    even = np.ones(columns, np.float32)
    if gain is None:
        return even
    values = widen(gain.stored.array(store.read), gain.stored.dtype).astype(np.float64) + gain.zero_centered
    if not gain.described and not gain.zero_centered and (values < 0).mean() > 0.1:
        return even  # Perhaps stored as gain - 1. Without a description there is no telling.
    power = np.abs(values) ** _GAIN_EXPONENT
    if not 0 < power.mean() < np.inf:
        return even
    return (power / power.mean() + _IMPORTANCE_FLOOR).astype(np.float32)


def round_slab(slab: Slab, read: Read, widths: Sequence[Width], column_importance: np.ndarray | None) -> list[Packed]:
    with slab.naming_faults():
        return kernels.quantize(slab.encoded(read), widths, column_importance)


def decode_slab(slab: Slab, read: Read) -> np.ndarray:
    """The values that the slab stands for, in float32."""
    if slab.weight.scale is None and slab.weight.stored.dtype != "BF16":
        return slab.raw(read).astype(np.float32)
    with slab.naming_faults():
        return kernels.decode(slab.encoded(read))


def float_values(slab: Slab, read: Read, dtype: str, add_one: bool) -> np.ndarray:
    """What a build stores for a slab that stays float."""
    if slab.weight.stored.dtype == dtype and not add_one:
        return slab.raw(read)
    values = decode_slab(slab, read)
    if add_one:
        values = kernels.decode(Encoded.unscaled(values + 1)) if dtype == "BF16" else values + 1
    return narrow(values, dtype)

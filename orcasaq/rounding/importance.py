"""How much each column's error counts when there is no data: by the gain of the norm that feeds it."""

import re
from collections.abc import Iterable

import numpy as np

from ..formats.dtypes import DTYPES, FLOATS, widen
from ..formats.safetensors import Stored
from ..planning.layout import Layout
from ..planning.roles import LAYER
from ..planning.tensors import ModelTensor

_LATENT_NORMS = {"q_b_proj": "q_a_layernorm", "kv_b_proj": "kv_a_layernorm", "unembed_out": "kv_a_layernorm"}
_READS_THE_STREAM = re.compile(r"([qkv]|qkv|[qfg]_a|[bg])_proj|kv_a_proj_with_mqa|query_key_value|in_proj\w*")
_MLP_NORMS = ("pre_feedforward_layernorm", "pre_mlp_layernorm", "post_attention_layernorm")
_FINAL_NORMS = ("norm", "norm_f", "ln_f", "final_layernorm", "final_norm")
# LongCat has two blocks a layer, each with norms of its own.
_NUMBERED_BLOCK = re.compile(r"(?:self_attn|mlps)(\.\d)\.")
# Channels with a large gain also tend to be large before it, so this beats the square on KL.
_GAIN_EXPONENT = 3
_IMPORTANCE_FLOOR = 1e-3


def importances(layout: Layout, tensors: Iterable[ModelTensor]) -> dict[ModelTensor, np.ndarray]:
    """For each tensor, one float32 a column, with a mean near 1. Each norm is read once."""
    norm_of = {tensor: find_gain(layout, tensor) for tensor in tensors}
    norms = list(set(filter(None, norm_of.values())))
    by_norm = {}
    for norm, data in zip(norms, layout.source.read_all([norm.span for norm in norms])):
        gains = widen(np.frombuffer(data, DTYPES[norm.dtype]), norm.dtype)
        by_norm[norm] = _from_gains(gains, layout, norm.name)
    found = {}
    for tensor, its_norm in norm_of.items():
        found[tensor] = by_norm[its_norm] if its_norm else np.ones(tensor.shape[-1], np.float32)
    return found


def importance(layout: Layout, tensor: ModelTensor) -> np.ndarray:
    return importances(layout, [tensor])[tensor]


def find_gain(layout: Layout, tensor: ModelTensor) -> Stored | None:
    """The weight of the norm whose output this matrix reads."""
    for name in _possible_norms(layout, tensor):
        if name in layout.weights:
            norm = layout.weights[name].stored
            fits = norm.shape == tensor.shape[-1:] and norm.dtype in FLOATS
            return norm if fits else None
    return None


def _possible_norms(layout: Layout, tensor: ModelTensor) -> list[str]:
    """Names in the release, likeliest first."""
    if tensor is layout.head:
        return _possible_final_norms(layout)
    name = tensor.sources[0]
    layer = LAYER.search(name)
    if not layer:
        return []
    block = _NUMBERED_BLOCK.match(name, layer.end())
    suffixes = [f"{block[1]}.weight"] if block else [".weight", ".0.weight"]
    input_norms = [f"{layer[0]}input_layernorm{suffix}" for suffix in suffixes]
    if layout.weights.keys().isdisjoint(input_norms):
        return []  # A post-norm block: its norms feed no matrix.
    if tensor.leaf in _LATENT_NORMS:
        attention = name.rsplit(".", 2)[0]
        return [f"{attention}.{_LATENT_NORMS[tensor.leaf]}.weight"]
    if tensor.role == "attention" and _READS_THE_STREAM.fullmatch(tensor.leaf):
        return input_norms
    if tensor.projection in ("gate", "up"):
        return [f"{layer[0]}{norm}{suffix}" for norm in _MLP_NORMS for suffix in suffixes]
    return []


def _possible_final_norms(layout: Layout) -> list[str]:
    """They lie beside the list of layers."""
    for name in layout.weights:
        if layer := LAYER.search(name):
            decoder = re.sub(r"\w+\.\d+\.$", "", layer[0])
            return [f"{decoder}{norm}.weight" for norm in _FINAL_NORMS]
    return []


def _from_gains(stored_gains: np.ndarray, layout: Layout, name: str) -> np.ndarray:
    even = np.ones(len(stored_gains), np.float32)
    gains = stored_gains.astype(np.float64)
    if layout.is_zero_centered(name):
        gains += 1
    elif not layout.family.has_rules and (gains < 0).mean() > 0.1:
        return even  # Perhaps stored as gain - 1. Without a description there is no telling.
    power = np.abs(gains) ** _GAIN_EXPONENT
    if not 0 < power.mean() < np.inf:
        return even
    return (power / power.mean() + _IMPORTANCE_FLOOR).astype(np.float32)

"""What rounding a matrix is expected to cost in KL, from its place in the model alone. docs/macs.md has the method.

Each kind of matrix costs about the same in a dense model as in a MoE, however many weights it has there. So a byte
buys far more in a small matrix than in a stack of experts.
"""

from collections.abc import Iterable, Mapping

from ..formats.quant import Quant
from ..rounding.methods import Quantize, Rounding
from .entries import Entry
from .layout import Layout
from .tensors import ModelTensor

# The KL with one kind of matrix rounded in every layer, by search, to 4 bits in groups of 64.
_QUERY_OR_KEY = 0.010
_VALUE = 0.050
_ATTENTION_OUTPUT = 0.017
_GATE_OR_UP = 0.033
_DOWN = 0.085
_HEAD = 0.060
_EMBEDDING = 0.015

_VALUE_NAMES = ("v_", "kv_", "wv", "wkv", "qkv", "query_key_value", "in_proj_qkv", "unembed_out")
_OUTPUT_NAMES = ("o_proj", "out_proj", "wo", "dense")
_MOST_LAYERS = 10_000  # A name may hold any number.
_FIRST_LAYER = 1.5
_LAST_MLP = 6.0  # Nothing after it can make up for its error.
_LOOKUP_OVER_EXPERTS = 4.0  # One more bit. No model with large lookup tables has been measured.

# The square of the range that a group of normal weights spans, against a group of 64.
_SPREAD = {16: 0.57, 32: 0.78, 64: 1.0, 128: 1.22}
_WITHOUT_SEARCH = 1.35


class Sensitivity:
    """For one layout. An audit gives `factors`, which scale each tensor's figure to what it measured."""

    def __init__(
        self, layout: Layout, factors: Mapping[ModelTensor, float] | None = None, default_factor: float = 1.0
    ) -> None:
        self._factors = factors or {}
        self._default_factor = default_factor
        self._layout = layout
        matrices = [tensor for tensor in layout.forms if tensor.is_matrix and not layout.is_mtp(tensor.name)]
        depth = 1 + max((tensor.layer or 0 for tensor in matrices), default=0)
        self._mlp_shares = _shares_by_layer(min(depth, _MOST_LAYERS), _LAST_MLP)
        self._attention_shares = _shares_by_layer(min(depth, _MOST_LAYERS), 1.0)
        self._tables = sum(tensor.role == "embedding" for tensor in matrices)
        routed_weights = sum(tensor.size for tensor in matrices if tensor.role == "routed")
        self._of_routed_weight = (2 * _GATE_OR_UP + _DOWN) / routed_weights if routed_weights else 0.0

    def expected_kl(self, entries: Iterable[Entry]) -> float:
        """Of a small model. Large ones do better, so it serves to compare builds and not to describe one."""
        total = 0.0
        for entry in entries:
            if isinstance(entry.action, Quantize):
                error = _relative_error(entry.action.quant, entry.action.rounding)
                factor = self._factors.get(entry.tensor, self._default_factor)
                total += factor * error * self._at_four_bits(entry.tensor)
        return total

    def _at_four_bits(self, tensor: ModelTensor) -> float:
        if tensor is self._layout.head:
            return _HEAD + (_EMBEDDING if tensor.role == "embedding" else 0)
        if tensor.role == "embedding":
            like_experts = _LOOKUP_OVER_EXPERTS * self._of_routed_weight * tensor.size
            return max(_EMBEDDING / max(1, self._tables), like_experts)
        shares = self._mlp_shares if tensor.projection else self._attention_shares
        return _of_kind(tensor) * shares[min(tensor.layer or 0, len(shares) - 1)]


def _shares_by_layer(depth: int, last_layer: float) -> list[float]:
    """Early layers matter more."""
    factors = [1.3 - 0.8 * layer / max(1, depth - 1) for layer in range(depth)]
    factors[0] *= _FIRST_LAYER
    factors[-1] *= last_layer
    total = sum(factors)
    return [factor / total for factor in factors]


def _of_kind(tensor: ModelTensor) -> float:
    if tensor.projection == "down":
        return _DOWN
    if tensor.leaf == "gate_up_proj":
        return 2 * _GATE_OR_UP
    if tensor.role != "attention":
        return _GATE_OR_UP
    if tensor.leaf.startswith(_VALUE_NAMES):
        return _VALUE
    if tensor.leaf.startswith(_OUTPUT_NAMES):
        return _ATTENTION_OUTPUT
    return _QUERY_OR_KEY


def _relative_error(quant: Quant, rounding: Rounding) -> float:
    """Squared, against a search to 4 bits in groups of 64."""
    step = 15 / (2**quant.bits - 1)
    error = step * step * _SPREAD[quant.group_size]
    return error if rounding.weighs_columns else error * _WITHOUT_SEARCH

"""The type of each tensor that stays float.

MLX computes in float32 as soon as F32 meets a 16-bit type, or F16 meets BF16. That doubles the KV cache, so a build
has one 16-bit type. The exceptions feed only decisions and decay rates, where precision matters and doesn't spread.
"""

import re
from collections.abc import Collection

from ..formats.dtypes import FLOATS
from .tensors import ModelTensor

_EXACT = re.compile(
    r"\.indexer\.|(^|[._])hc[._]|\.(A_log|dt_bias|D|e_score_correction_bias|expert_bias|router_bias)$",
)
_JOINS_ACTIVATIONS = ("weight", "bias", "sinks")


class FloatTypes:
    """Decides for all of one release's tensors."""

    def __init__(self, tensors: Collection[ModelTensor], wanted: str | None) -> None:
        found = {tensor.source_dtype for tensor in tensors if not (self.is_exact(tensor) or tensor.formula)}
        self._all_in_float32 = found.isdisjoint({"F16", "BF16"})
        # The release's 16-bit type. Where both occur it is BF16, which can hold any F16's magnitude.
        self.released = "F16" if "F16" in found and "BF16" not in found else "BF16"
        self.dtype = wanted or self.released

    def is_exact(self, tensor: ModelTensor) -> bool:
        if _EXACT.search(tensor.name):
            return True
        # Some runtimes multiply by a router's scores without casting back.
        return tensor.role == "router" and not tensor.widens and tensor.leaf != "shared_expert_gate"

    def of(self, tensor: ModelTensor) -> str:
        dtype = self._beside_released(tensor)
        return self.dtype if dtype == self.released else dtype

    def _beside_released(self, tensor: ModelTensor) -> str:
        """Its type in a build that keeps the release's 16-bit type."""
        if tensor.formula and tensor.source_dtype != tensor.parts[0].weight.stored.dtype and not tensor.is_encoded:
            return tensor.source_dtype  # The runtime chose it.
        if tensor.is_encoded:
            return self.released
        if tensor.source_dtype not in FLOATS or tensor.source_dtype == self.released:
            return tensor.source_dtype
        if self.is_exact(tensor):
            return "F32"  # It holds the other 16-bit type exactly.
        is_bare_array = not tensor.name.endswith(_JOINS_ACTIVATIONS)
        singled_out = tensor.source_dtype == "F32" and not self._all_in_float32
        # Of an unknown array, all that we know is that the release saw a reason to keep it precise.
        return "F32" if is_bare_array and singled_out and not tensor.widens else self.released

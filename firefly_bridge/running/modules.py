"""Stand-ins that make every matrix, routed experts included, an nn.Linear that can be watched and swapped."""

import os
from collections.abc import Callable

import torch
from torch import Tensor, nn

Observer = Callable[["Linear", Tensor, Tensor | None, Tensor | None], None]

_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN keeps a workspace for each of its last 1,024 shapes, and experts seldom repeat one: that is gigabytes.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "16")


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch sends float32 to MKL, which leaves AVX-512 unused on AMD. oneDNN is twice as fast there.

    A few rows stay with torch: over so few, one flipped int8 activation moves a score away from Firefly's.
    """
    plain = type(weight) is Tensor and weight.is_cpu and rows.dtype == weight.dtype == torch.float32
    if _ONEDNN and plain and rows.numel() > 32 * rows.shape[-1]:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


class Linear(nn.Linear):
    input_scale: Tensor | None = None
    observer: Observer | None = None

    def forward(self, input: Tensor, tokens: Tensor | None = None, shares: Tensor | None = None) -> Tensor:
        """An expert is also told which tokens it got, and the router's weight for each."""
        if self.observer:
            self.observer(self, input, tokens, shares)
        return linear(input if self.input_scale is None else input * self.input_scale, self.weight, self.bias)


class Experts(nn.Module):
    """Replaces transformers' fused 3-D expert parameters, and keeps its activation."""

    def __init__(self, fused: nn.Module) -> None:
        super().__init__()
        self.num_experts, hidden, inner = fused.get_parameter("down_proj").shape
        self._gate: Callable[[Tensor], Tensor] = fused._apply_gate  # type: ignore[assignment]
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.ModuleList(_hollow(*shape) for _ in range(self.num_experts))
            for shape in ((hidden, inner), (hidden, inner), (inner, hidden))
        )

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        names = {name for name, _ in module.named_parameters(recurse=False)}
        return (
            names == {"gate_up_proj", "down_proj"}
            and hasattr(module, "_apply_gate")
            and not getattr(module, "is_transposed", False)
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states)
        chosen = top_k_index.flatten()
        slots = chosen.argsort(stable=True).split(chosen.bincount(minlength=self.num_experts).tolist())
        for slot, gate, up, down in zip(slots, self.gate_proj, self.up_proj, self.down_proj):
            if len(slot):
                tokens, shares = slot // top_k_index.shape[1], top_k_weights.flatten()[slot]
                inputs = hidden_states.index_select(0, tokens)
                inner = self._gate(torch.cat([gate(inputs, tokens, shares), up(inputs, tokens, shares)], -1))
                output.index_add_(0, tokens, down(inner, tokens, shares).mul_(shares[:, None]))
        return output


def _hollow(columns: int, rows: int) -> Linear:
    """nn.Linear's constructor draws random weights, which takes seconds for 37,000 of them even on `meta`."""
    module = Linear.__new__(Linear)
    nn.Module.__init__(module)
    module.in_features, module.out_features = columns, rows
    module.weight = nn.Parameter(torch.empty(rows, columns, device="meta"), requires_grad=False)
    module.register_parameter("bias", None)
    return module

"""Stand-ins that make every matrix, routed experts included, an nn.Linear that can be watched and swapped."""

import os
from collections.abc import Callable

import torch
from torch import Tensor, nn

# Called with a Linear and the arguments of its `forward`.
Observer = Callable[["Linear", Tensor, Tensor | None, Tensor | None], None]

_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 32


def limit_onednn_caches() -> None:
    """oneDNN keeps a workspace for each of its last 1,024 shapes, and experts seldom repeat one: that is gigabytes.

    It reads these limits once, so they must be set before the first matmul.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch sends float32 to MKL, which leaves AVX-512 unused on AMD. oneDNN is twice as fast there.

    A few rows stay with torch: over so few, one flipped int8 activation moves a score away from Firefly's.
    """
    is_plain = type(weight) is Tensor  # torchao's weights are subclasses.
    is_cpu_float32 = is_plain and weight.is_cpu and rows.dtype == weight.dtype == torch.float32
    has_many_rows = rows.numel() > _FEW_ROWS * rows.shape[-1]
    if _ONEDNN and is_cpu_float32 and has_many_rows:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


class Linear(nn.Linear):
    """An nn.Linear that shows its inputs to an observer, and scales them if its weight was treated."""

    input_scale: Tensor | None = None
    observer: Observer | None = None

    def forward(self, input: Tensor, tokens: Tensor | None = None, shares: Tensor | None = None) -> Tensor:
        """An expert is also told which tokens it got, and the router's weight for each."""
        if self.observer:
            self.observer(self, input, tokens, shares)
        if self.input_scale is not None:
            input = input * self.input_scale
        return linear(input, self.weight, self.bias)


class Experts(nn.Module):
    """Replaces transformers' fused 3-D expert parameters, and keeps its activation."""

    def __init__(self, fused: nn.Module) -> None:
        super().__init__()
        count, hidden, inner = fused.get_parameter("down_proj").shape
        self.num_experts = count
        self._activation: Callable[[Tensor], Tensor] = fused._apply_gate  # type: ignore[assignment]
        self.gate_proj = _hollow_linears(count, rows=inner, columns=hidden)
        self.up_proj = _hollow_linears(count, rows=inner, columns=hidden)
        self.down_proj = _hollow_linears(count, rows=hidden, columns=inner)

    @staticmethod
    def can_replace(module: nn.Module) -> bool:
        names = {name for name, _ in module.named_parameters(recurse=False)}
        if names != {"gate_up_proj", "down_proj"}:
            return False
        return hasattr(module, "_apply_gate") and not getattr(module, "is_transposed", False)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # A slot is one of a token's choices of expert.
        slots_per_token = top_k_index.shape[1]
        expert_of_slot = top_k_index.flatten()
        share_of_slot = top_k_weights.flatten()
        slot_counts = expert_of_slot.bincount(minlength=self.num_experts).tolist()
        slots_by_expert = expert_of_slot.argsort(stable=True).split(slot_counts)

        output = torch.zeros_like(hidden_states)  # [tokens, hidden]
        for slots, gate, up, down in zip(slots_by_expert, self.gate_proj, self.up_proj, self.down_proj):
            if len(slots) == 0:
                continue
            tokens = slots // slots_per_token
            shares = share_of_slot[slots]
            inputs = hidden_states.index_select(0, tokens)
            gate_and_up = torch.cat([gate(inputs, tokens, shares), up(inputs, tokens, shares)], -1)
            its_output = down(self._activation(gate_and_up), tokens, shares)
            its_output *= shares[:, None]
            output.index_add_(0, tokens, its_output)
        return output


def _hollow_linears(count: int, rows: int, columns: int) -> nn.ModuleList:
    """nn.Linear's constructor draws random weights, which takes seconds for 37,000 of them even on `meta`."""
    modules = []
    for _ in range(count):
        module = Linear.__new__(Linear)
        nn.Module.__init__(module)
        module.in_features = columns
        module.out_features = rows
        module.weight = nn.Parameter(torch.empty(rows, columns, device="meta"), requires_grad=False)
        module.register_parameter("bias", None)
        modules.append(module)
    return nn.ModuleList(modules)

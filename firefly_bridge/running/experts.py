"""Routed experts, run as grouped products, a stack of them at a time.

transformers' module keeps its activation, biases and norms. Its matrices are taken out, and its calls are handed to us.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from .budget import Workspace
from .modules import Groups, Loaded, grouped_linear

_MATRICES = ("gate_up_proj", "up_proj", "down_proj")

Stacks = Mapping[str, Sequence[Loaded]]  # By projection.
# Called with whether rows go into the down projection, the rows, each one's token and share, and their groups.
Observer = Callable[[bool, Tensor, Tensor, Tensor, Groups], None]


class ExpertCall:
    """Tokens that wait for a layer's experts, and the sum of what those have given so far."""

    def __init__(self, inputs: Tensor, experts: Tensor, shares: Tensor, count: int, workspace: Workspace) -> None:
        # A slot is one of a token's choices of expert. They are sorted by expert.
        expert_of_slot = experts.flatten()
        order = expert_of_slot.argsort(stable=True)
        self.inputs = workspace.park(inputs)  # [tokens, hidden]
        self.outputs = workspace.park(torch.zeros_like(inputs))
        self.tokens = order // experts.shape[-1]
        self.shares = shares.flatten()[order]
        self.experts = expert_of_slot[order]
        counts = expert_of_slot.bincount(minlength=count)
        self._ends = counts.cumsum(0)
        self._counts: list[int] = counts.tolist()
        self._starts = [0, *accumulate(self._counts)]

    def slots_of(self, stack: range) -> tuple[slice, Groups]:
        first = self._starts[stack.start]
        ends = self._ends[stack.start : stack.stop] - first
        return slice(first, self._starts[stack.stop]), Groups(self._counts[stack.start : stack.stop], ends.int())


class Experts:
    """One layer's. `handler` answers the model's calls, and the runner sets it."""

    handler: Callable[[Tensor, Tensor, Tensor], Tensor]

    def __init__(self, module: Any, parent: Any) -> None:
        self.module = module
        self.count = len(module.down_proj)
        self.has_gate = hasattr(module, "gate_up_proj")
        # Llama 4 scales what goes into an expert, and sends every token through all of them.
        self._scales_inputs = not hasattr(module, "_apply_gate")
        for name in _MATRICES:
            module._parameters.pop(name, None)
        module.forward = self._answer
        if self._scales_inputs:
            parent.forward = partial(_route_as_llama4, parent)

    @staticmethod
    def can_stand_in_for(module: nn.Module) -> bool:
        is_stacked = isinstance(getattr(module, "down_proj", None), nn.Parameter)
        return is_stacked and (hasattr(module, "_apply_gate") or type(module).__name__ == "Llama4TextExperts")

    def run(self, call: ExpertCall, stack: range, weights: Stacks, observer: Observer | None = None) -> None:
        """Add these experts' part to the call's outputs. With no down projection, only the observer gets anything."""
        slots, groups = call.slots_of(stack)
        if slots.start == slots.stop:
            return
        tokens = call.tokens[slots]
        shares = call.shares[slots]
        experts = call.experts[slots]
        rows = call.inputs.index_select(0, tokens.to(call.inputs.device)).to(tokens.device)  # [slots, hidden]
        if self._scales_inputs:
            rows *= shares[:, None]
        entering = tuple(name for name in ("gate", "up") if name in weights)
        if observer:
            observer(False, rows, tokens, shares, groups)
        inner = self._activate([grouped_linear(rows, groups, weights[name]) for name in entering], experts)
        if observer:
            observer(True, inner, tokens, shares, groups)
        if "down" not in weights:
            return
        outputs = self._with_bias(grouped_linear(inner, groups, weights["down"]), "down_proj_bias", experts)
        if getattr(self.module, "has_post_expert_norm", False):
            outputs = self.module._apply_post_expert_norm(outputs, experts)
        if not self._scales_inputs:
            outputs *= shares[:, None]
        call.outputs.index_add_(0, tokens.to(call.outputs.device), outputs.to(call.outputs))

    def _answer(self, inputs: Tensor, *choices: Tensor, **named_choices: Tensor) -> Tensor:
        experts, shares = (*choices, *named_choices.values())
        return self.handler(inputs, experts, shares)

    def _activate(self, projected: list[Tensor], experts: Tensor) -> Tensor:
        if not self.has_gate:
            return self.module.act_fn(self._with_bias(projected[0], "up_proj_bias", experts))
        if getattr(self.module, "is_concatenated", True):
            joined = torch.cat(projected, -1)
        else:
            joined = torch.stack(projected, -1).flatten(-2)
        joined = self._with_bias(joined, "gate_up_proj_bias", experts)
        if not self._scales_inputs:
            return self.module._apply_gate(joined)
        gate, up = joined.chunk(2, -1)
        return self.module.act_fn(gate) * up

    def _with_bias(self, values: Tensor, name: str, experts: Tensor) -> Tensor:
        bias = getattr(self.module, name, None)
        return values if bias is None else values + bias[experts]


def _route_as_llama4(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(tokens)
    shares, experts = scores.topk(block.top_k)
    return block.experts(tokens, experts, shares) + block.shared_expert(tokens), logits

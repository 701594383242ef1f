"""Taps are the outputs of each layer and of its two blocks, under Firefly's names."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from ..running.runner import Runner
from ..running.skeleton import decoder_of
from ..running.variants import Candidate
from ..running.whole import whole_model
from ..texts import Batch

# Firefly's name for a block, and the names that transformers' models give it.
_BLOCKS = {"self_attn": ("self_attn", "linear_attn"), "mlp": ("mlp", "block_sparse_moe", "feed_forward")}

Taps = dict[str, torch.Tensor]  # In forward order. Each is [windows, positions, ...].


def run_taps(runner: Runner, candidate: Candidate, batches: Sequence[Batch]) -> Taps:
    """The batches must all have one width."""
    outputs: dict[str, list[torch.Tensor]] = defaultdict(list)

    def keep(name: str, values: torch.Tensor) -> None:
        outputs[name].append(values.to("cpu", copy=True))  # The model may go on to change it in place.

    def after_module(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        keep(name, output[0] if isinstance(output, tuple) else output)

    with whole_model(runner, candidate) as model, ExitStack() as hooks:
        for name, module in _tapped_modules(runner).items():
            hooks.enter_context(module.register_forward_hook(partial(after_module, name)))
        decoder = decoder_of(model)
        for batch in batches:
            output = decoder(**batch.inputs(runner.device))
            keep("final_norm", output.last_hidden_state)
    return {name: torch.cat(parts).contiguous() for name, parts in outputs.items()}


def mask_of(batches: Sequence[Batch]) -> torch.Tensor:
    """The positions of a tap that count."""
    return torch.cat([batch.mask for batch in batches])


def _tapped_modules(runner: Runner) -> dict[str, nn.Module]:
    modules = {}
    for number, layer in enumerate(runner.layers):
        for block, attributes in _BLOCKS.items():
            for attribute in attributes:
                if hasattr(layer, attribute):
                    modules[f"layer.{number}.{block}"] = getattr(layer, attribute)
                    break
        modules[f"layer.{number}"] = layer
    return modules

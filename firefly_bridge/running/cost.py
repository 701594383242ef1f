"""Telling a user how long a job's arithmetic will take on their device."""

import math
import time

import torch

from .modules import linear
from .runner import Runner

_TRIAL_SIZE = {"cpu": 1024}  # A GPU needs a larger product to show its speed.
_GPU_TRIAL_SIZE = 4096
_TRIALS = 3
_MINUTES_AS_HOURS = 120


def describe_work(runner: Runner, tokens: int) -> str:
    """For work that comes to running the model over so many tokens."""
    minutes = math.ceil(tokens * _weights_a_token(runner) / _products_a_second(runner) / 60)
    duration = f"{minutes} min" if minutes < _MINUTES_AS_HOURS else f"{minutes / 60:,.0f} hours"
    return (
        f"That is about as much as running the model over {tokens:,} tokens: at least {duration} "
        f"in {runner.dtype_name} on {runner.device}."
    )


def _weights_a_token(runner: Runner) -> float:
    active = runner.layout.source.active_experts or 1
    total = float(runner.places.head.tensor.size)
    for layer in runner.places.turns:
        total += sum(tensor.size for site in layer.resident for tensor in site.tensors)
        total += sum(site.tensor.size * active / site.matrices for site in layer.routed)
    return total


def _products_a_second(runner: Runner) -> float:
    size = _TRIAL_SIZE.get(runner.device.type, _GPU_TRIAL_SIZE)
    matrix = torch.ones(size, size, dtype=runner.dtype, device=runner.device)
    seconds = []
    for _ in range(_TRIALS):
        start = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return size**3 / min(seconds)

"""Treatments scale a matrix's input channels before it is quantized, and divide its inputs to match."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from orcasaq.documents import Strict, validate
from orcasaq.errors import OrcaError

from ..running.assembling import Weights
from ..running.modules import Loaded, each_matrix, linear
from ..running.runner import Runner
from ..running.sites import Site
from ..running.variants import SOURCE, Order
from ..running.watching import Seen, Watch
from ..schemes import Scheme, Torchao
from ..texts import Batch

_DEAD_PEAK = 1e-5


class Treatment(Strict):
    """A way to choose the scales. Its fields are its `params` in a recipe."""

    name: ClassVar[str]

    def scales(self, site: Site, inputs: Tensor, weight: Tensor, scheme: Scheme) -> Tensor:
        """One factor for each input channel. `inputs` is [tokens, channels], and `weight` is [rows, channels]."""
        raise NotImplementedError


Treatments = tuple[Treatment, ...]


class SmoothQuant(Treatment):
    """Moves a share `alpha` of each channel's range from the activations into the weights."""

    name = "smoothquant"
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    scope: tuple[str, ...] | None = None  # The names of the sites to treat. None is all.

    def scales(self, site: Site, inputs: Tensor, weight: Tensor, scheme: Scheme) -> Tensor:
        input_peaks = inputs.abs().amax(0).float()
        if self.scope is not None and site.name not in self.scope:
            return torch.ones_like(input_peaks)
        weight_peaks = weight.abs().amax(0).float()
        balanced = input_peaks**self.alpha / weight_peaks ** (1 - self.alpha)
        is_live = (input_peaks > _DEAD_PEAK) & (weight_peaks > _DEAD_PEAK)
        return torch.where(is_live, balanced, 1.0)


class Awq(Treatment):
    """Tries powers of each channel's mean input, from 0 to just under 1, and takes the one with least output error.

    torchao's own needs a whole-model pass and one of its int4 tensors, so it can't stream or serve MLX widths.
    """

    name = "awq"
    group_size: int = 32
    scale_search_space_size: Annotated[int, Field(ge=1, le=200)] = 20

    def scales(self, site: Site, inputs: Tensor, weight: Tensor, scheme: Scheme) -> Tensor:
        loudness = inputs.abs().float().mean(0).clamp(min=1e-4)
        wanted = linear(inputs, weight)

        def output_error(scales: Tensor) -> float:
            quantized = scheme.quantize((weight * scales).to(weight))
            found = linear((inputs / scales).to(inputs), quantized)
            return (found - wanted).float().square().mean().item()

        trials = []
        for step in range(self.scale_search_space_size):
            power = loudness ** (step / self.scale_search_space_size)
            middle = (power.max() * power.min()).sqrt()
            trials.append(power / middle)
        return min(trials, key=output_error)


# By the part of a recipe that may name them.
PRE_TRANSFORMS: dict[str, type[Treatment]] = {SmoothQuant.name: SmoothQuant}
QUANTIZERS: dict[str, type[Treatment]] = {Awq.name: Awq}


def look_up(registered: dict[str, type[Treatment]], name: str, params: dict[str, Any], origin: str) -> Treatment:
    if name not in registered:
        raise OrcaError(f"{origin}: {name!r} is not registered for that step; there is {', '.join(registered)}")
    return validate(params, registered[name], f"{origin}, {name}")


@dataclass(frozen=True, eq=False)
class Treated:
    """The variant that scales each matrix as was fitted for it, and then quantizes it."""

    scheme: Scheme
    scales: dict[tuple[Site, int], Tensor]  # By site, and which of its matrices.

    def load(self, order: Order) -> Weights:
        originals = SOURCE.load(order)

        def weights() -> list[Loaded]:
            treated = []
            for number, weight in enumerate(each_matrix(originals()), order.stack.start if order.stack else 0):
                scales = self.scales.get((order.site, number), weight.new_ones(1))
                treated.append((self.scheme.quantize((weight * scales).to(weight)), (1 / scales).to(weight)))
            if order.stack is None or isinstance(self.scheme, Torchao):
                return [Loaded(*each) for each in treated]
            # Plain weights can take the inputs' factors in, and run as one stack.
            return [Loaded(torch.stack([weight * input_scale for weight, input_scale in treated]))]

        return weights


class Inputs:
    """A watcher that keeps each matrix's inputs, without padding."""

    def __init__(self, _: Site, stack: range) -> None:
        self._parts: list[list[Tensor]] = [[] for _ in stack]

    def add(self, seen: Seen) -> None:
        counts = seen.groups.counts
        for parts, rows, shares in zip(self._parts, seen.rows.split(counts), seen.shares.split(counts)):
            parts.append(rows[shares != 0])

    def of(self, place: int) -> Tensor | None:
        """None for an expert that no token reached."""
        parts = self._parts[place]
        return torch.cat(parts) if any(map(len, parts)) else None


class Matrix(NamedTuple):
    site: Site
    number: int  # Among the site's.
    weight: Tensor
    inputs: Tensor


def reached_matrices(runner: Runner, sites: Sequence[Site], batches: Sequence[Batch]) -> Iterator[Matrix]:
    """Each of the source's that some token reached, while it is loaded."""
    for watched in runner.watch(batches, Watch(set(sites), Inputs)):
        for site, weights in watched.weights.items():
            for place, number in enumerate(watched.stack):
                inputs = watched.watcher.of(place)
                if inputs is not None:
                    yield Matrix(site, number, weights[place], inputs)


def treat(
    runner: Runner, sites: Sequence[Site], batches: Sequence[Batch], scheme: Scheme, treatments: Treatments
) -> Treated:
    """Fit the treatments on the source's activations. An expert that no token reached is left as it is."""
    scales = {}
    for site, number, weight, inputs in reached_matrices(runner, sites, batches):
        scales[site, number] = _fit_scales(site, inputs, weight, scheme, treatments)
    return Treated(scheme, scales)


def _fit_scales(site: Site, inputs: Tensor, weight: Tensor, scheme: Scheme, treatments: Treatments) -> Tensor:
    """Each treatment sees the matrix as those before it left it."""
    scales = torch.ones(inputs.shape[1], device=inputs.device)
    for treatment in treatments:
        scaled_inputs = (inputs / scales).to(inputs)
        scaled_weight = (weight * scales).to(inputs)
        scales *= treatment.scales(site, scaled_inputs, scaled_weight, scheme)
    return scales

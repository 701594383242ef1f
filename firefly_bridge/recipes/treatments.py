"""Treatments scale a matrix's input channels before it is quantized, and divide its inputs to match."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from orcasaq.documents import Strict, validate
from orcasaq.errors import OrcaError
from orcasaq.planning.layout import Layout

from ..running.modules import Linear, linear
from ..running.runner import Runner, Seen
from ..running.sites import Loaded, Site
from ..running.variants import SOURCE
from ..schemes import Scheme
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
    scales: dict[Linear, Tensor]

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        loaded = []
        for module, (weight, _) in zip(site.linears, SOURCE.load(site, layout)):
            scales = self.scales.get(module, weight.new_ones(1))
            quantized = self.scheme.quantize((weight * scales).to(weight))
            input_scale = (1 / scales).to(weight)
            loaded.append(Loaded(quantized, input_scale))
        return loaded


def treat(
    runner: Runner, sites: Sequence[Site], batches: Sequence[Batch], scheme: Scheme, treatments: Treatments
) -> Treated:
    """Fit the treatments on the source's activations. An expert that no token reached is left as it is."""
    wanted = set(sites)
    scales = {}
    for layer_sites, seen in runner.activations(batches, lambda site: site in wanted):
        for site in layer_sites:
            for module in site.linears:
                inputs = counted_rows(seen[module])
                if inputs is not None:
                    scales[module] = _fit_scales(site, inputs, module.weight, scheme, treatments)
    return Treated(scheme, scales)


def counted_rows(seen: list[Seen]) -> Tensor | None:
    """A matrix's inputs without padding, or None if it had none."""
    parts = [each.rows[each.shares != 0] for each in seen]
    if not any(len(part) for part in parts):
        return None
    return torch.cat(parts)


def _fit_scales(site: Site, inputs: Tensor, weight: Tensor, scheme: Scheme, treatments: Treatments) -> Tensor:
    """Each treatment sees the matrix as those before it left it."""
    scales = torch.ones(inputs.shape[1], device=inputs.device)
    for treatment in treatments:
        scaled_inputs = (inputs / scales).to(inputs)
        scaled_weight = (weight * scales).to(inputs)
        scales *= treatment.scales(site, scaled_inputs, scaled_weight, scheme)
    return scales

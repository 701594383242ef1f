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


class Treatment(Strict):
    name: ClassVar[str]

    def scales(self, site: Site, inputs: Tensor, weight: Tensor, scheme: Scheme) -> Tensor:
        """One factor for each input channel."""
        raise NotImplementedError

    def document(self) -> dict[str, Any]:
        return {"name": self.name, "params": self.model_dump(mode="json")}


class SmoothQuant(Treatment):
    name = "smoothquant"
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.5
    scope: tuple[str, ...] | None = None

    def scales(self, site: Site, inputs: Tensor, weight: Tensor, scheme: Scheme) -> Tensor:
        activations, weights = inputs.abs().amax(0).float(), weight.abs().amax(0).float()
        live = (activations > 1e-5) & (weights > 1e-5) & (self.scope is None or site.name in self.scope)
        return torch.where(live, activations**self.alpha / weights ** (1 - self.alpha), 1.0)


class Awq(Treatment):
    """torchao's own needs a whole-model pass and one of its int4 tensors, so it can't stream or serve MLX widths."""

    name = "awq"
    group_size: int = 32
    scale_search_space_size: Annotated[int, Field(ge=1, le=200)] = 20

    def scales(self, site: Site, inputs: Tensor, weight: Tensor, scheme: Scheme) -> Tensor:
        loudness, wanted = inputs.abs().float().mean(0).clamp(min=1e-4), linear(inputs, weight)

        def error(scales: Tensor) -> float:
            found = linear((inputs / scales).to(inputs), scheme.quantize((weight * scales).to(weight)))
            return (found - wanted).float().square().mean().item()

        powers = (loudness ** (step / self.scale_search_space_size) for step in range(self.scale_search_space_size))
        return min((power / (power.max() * power.min()).sqrt() for power in powers), key=error)


PRE_TRANSFORMS: dict[str, type[Treatment]] = {SmoothQuant.name: SmoothQuant}
QUANTIZERS: dict[str, type[Treatment]] = {Awq.name: Awq}


def look_up(registered: dict[str, type[Treatment]], name: str, params: dict[str, Any], origin: str) -> Treatment:
    if name not in registered:
        raise OrcaError(f"{origin}: {name!r} is not registered for that step; there is {', '.join(registered)}")
    return validate(params, registered[name], f"{origin}, {name}")


@dataclass(frozen=True, eq=False)
class Treated:
    scheme: Scheme
    scales: dict[Linear, Tensor]

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        loaded = []
        for module, (weight, _) in zip(site.linears, SOURCE.load(site, layout)):
            scales = self.scales.get(module, weight.new_ones(1))
            loaded.append(Loaded(self.scheme.quantize((weight * scales).to(weight)), (1 / scales).to(weight)))
        return loaded


def treat(
    runner: Runner, sites: Sequence[Site], batches: Sequence[Batch], scheme: Scheme, treatments: Sequence[Treatment]
) -> Treated:
    """Fit the treatments in order, on the source's activations. An expert that no token reached is left as it is."""
    fitted, wanted = {}, set(sites)
    for layer_sites, seen in runner.activations(batches, wanted.__contains__):
        for site, module in [(each, module) for each in layer_sites for module in each.linears]:
            if (inputs := counted_rows(seen[module])) is not None:
                scales = torch.ones(inputs.shape[1], device=inputs.device)
                for treatment in treatments:
                    scales *= treatment.scales(
                        site, (inputs / scales).to(inputs), (module.weight * scales).to(inputs), scheme
                    )
                fitted[module] = scales
    return Treated(scheme, fitted)


def counted_rows(seen: list[Seen]) -> Tensor | None:
    rows = [rows[shares != 0] for rows, shares in seen]
    return torch.cat(rows) if sum(map(len, rows)) else None

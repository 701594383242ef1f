"""Where in the stream each site is needed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from orcasaq.errors import OrcaError, size_text

from .experts import ExpertCall, Experts, Observer
from .modules import Loaded
from .sites import Site, Target
from .skeleton import layers_of, order_of_layers
from .tables import Table


class Layer(NamedTuple):
    number: int
    resident: list[Site]  # In the model while the layer runs.
    routed: list[Site]  # Streamed past it.
    stacks: list[range]  # The experts that are decoded at one time.
    shards: list[Site]  # Of its lookup table, which are streamed too.

    @property
    def entering(self) -> list[Site]:
        """The experts' gate and up."""
        return [site for site in self.routed if site.tensor.projection != "down"]

    @property
    def experts(self) -> Experts:
        assert self.routed[0].experts
        return self.routed[0].experts

    @property
    def table(self) -> Table:
        assert self.shards[0].shard
        return self.shards[0].shard.table

    def run_experts(
        self, call: ExpertCall, stack: range, values: Sequence[Sequence[Loaded]], observer: Observer | None = None
    ) -> None:
        """`values` has the stack's weights for each routed site."""
        weights = {str(site.tensor.projection): its_values for site, its_values in zip(self.routed, values)}
        self.experts.run(call, stack, weights, observer)


class Places:
    def __init__(self, model: Any, sites: Sequence[Site], stack_weights: int) -> None:
        self.embedding = _site_of(model.get_input_embeddings(), sites)
        self.head = _site_of(model.get_output_embeddings(), sites)
        self.is_tied = self.head is self.embedding
        by_layer: dict[int | None, list[Site]] = {}
        for site in sites:
            by_layer.setdefault(site.tensor.layer, []).append(site)
        # Such as the final norm.
        self.always = [site for site in by_layer.get(None, ()) if site not in (self.embedding, self.head)]
        depth = len(layers_of(model))
        self.layers = [_layer(number, by_layer.get(number, []), stack_weights) for number in range(depth)]
        self.turns = [self.layers[number] for number in order_of_layers(model)]
        self.experts = {}
        for site in sites:
            if site.experts and site.tensor.layer is not None:
                self.experts[site.tensor.layer] = site.experts

    def refuse_layers_over(self, memory: int, dtype: torch.dtype) -> None:
        """All of a layer but its streamed experts and tables is decoded at once."""
        for layer in self.layers:
            tensors = [tensor for site in layer.resident for tensor in site.tensors]
            nbytes = sum(tensor.size for tensor in tensors) * dtype.itemsize
            if nbytes > memory:
                largest = max(tensors, key=lambda tensor: tensor.size)
                raise OrcaError(
                    f"layer {layer.number} needs {size_text(nbytes)} for what can't be streamed, such as "
                    f"{largest.name}, and the device has {size_text(memory)}"
                )


def _site_of(module: Any, sites: Sequence[Site]) -> Site:
    return next(site for site in sites if Target(module, "weight") in site.targets)


def _layer(number: int, sites: list[Site], stack_weights: int) -> Layer:
    resident = [site for site in sites if not site.experts and not site.shard]
    shards = [site for site in sites if site.shard]
    routed = [site for site in sites if site.experts]
    if not routed:
        return Layer(number, resident, [], [], shards)
    count = routed[0].matrices
    weights_of_each = sum(site.tensor.size // site.tensor.shape[0] for site in routed)
    size = max(1, stack_weights // weights_of_each)
    stacks = [range(start, min(count, start + size)) for start in range(0, count, size)]
    return Layer(number, resident, routed, stacks, shards)

"""One candidate as an ordinary model, for code that calls it itself: a user's metric, or Firefly's taps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .experts import ExpertCall
from .loading import Parcel
from .modules import Loaded
from .places import Layer
from .runner import Runner
from .sites import Site
from .variants import SOURCE, Candidate

_RESIDENT_SHARE = 2  # A model stays loaded between calls if it is within this many times the budget for states.


@contextmanager
def whole_model(runner: Runner, candidate: Candidate) -> Iterator[Any]:
    """A large one loads each layer as it is reached. Its outputs are on the device that its inputs came from."""
    weights = sum(tensor.size for tensor in runner.layout.tensors)
    stays_loaded = weights * runner.dtype.itemsize <= _RESIDENT_SHARE * runner.budget.state_bytes
    kept: dict[tuple[Site, range | None], list[Loaded]] = {}

    def load(sites: Sequence[Site], stack: range | None = None) -> list[list[Loaded]]:
        if all((site, stack) in kept for site in sites):
            return [kept[site, stack] for site in sites]
        delivery = runner.loader.load(Parcel({site: [candidate.get(site, SOURCE)] for site in sites}, stack))
        values = [weights() for weights in delivery.values()]
        if stays_loaded:
            kept.update({(site, stack): its_values for site, its_values in zip(sites, values)})
        return values

    def install(sites: Sequence[Site]) -> None:
        for site, values in zip(sites, load(sites)):
            site.install(values)

    def run_experts(layer: Layer, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        call = ExpertCall(inputs, chosen, shares, layer.routed[0].matrices, runner.workspace)
        for stack in layer.stacks:
            layer.run_experts(call, stack, load(layer.routed, stack))
        return runner.workspace.fetch(call.outputs)

    def look_up(layer: Layer, ids: Tensor) -> Tensor:
        wanted = ids.unique()
        shards = (site.shard.rows_among(wanted, load([site])[0][0].weight) for site in layer.shards if site.shard)
        return layer.table.look_up(ids, shards)

    def load_and_run(number: int, *args: Any, **kwargs: Any) -> Any:
        resident = places.layers[number].resident
        install(resident)
        output = runner.stepper.real_forwards[number](*args, **kwargs)
        for site in () if stays_loaded else resident:
            site.clear()
        return output

    places = runner.places
    runner.release()
    install(list(dict.fromkeys([places.embedding, places.head, *places.always])))
    for number, experts in places.experts.items():
        experts.handler = partial(run_experts, places.layers[number])
    for layer in places.layers:
        if layer.shards:
            layer.table.handler = partial(look_up, layer)
    runner.stepper.in_place_of_layers = load_and_run
    with torch.no_grad(), runner.explaining_memory(), _crossing_devices(runner.model, runner.device):
        yield runner.model
    runner.release()


@contextmanager
def _crossing_devices(model: Any, device: torch.device) -> Iterator[None]:
    """A metric that was written for the CPU works on any device."""
    origins = []

    def move_in(_: Any, args: Any, kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        origins.append(tensors[0].device if tensors else device)
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))

    def move_out(_: Any, __: Any, output: Any) -> Any:
        origin = origins.pop()
        return tree_map_only(Tensor, lambda tensor: tensor.to(origin), output)

    with model.register_forward_pre_hook(move_in, with_kwargs=True), model.register_forward_hook(move_out):
        yield

"""Lookup tables inside a layer. One can hold tens of billions of weights, so it is streamed a shard at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Rows(NamedTuple):
    """Those of one shard that some text looks up."""

    ids: Tensor  # Rising.
    values: Tensor


class Table:
    """`handler` answers the model's calls, and the runner sets it."""

    handler: Callable[[Tensor], Tensor]

    def __init__(self, module: nn.Embedding, dtype: torch.dtype, device: torch.device) -> None:
        self.module = module
        del module.weight
        # The model glances at it for its device.
        vars(module)["weight"] = torch.empty(0, module.embedding_dim, dtype=dtype, device=device)
        vars(module)["forward"] = lambda ids: self.handler(ids)

    def look_up(self, ids: Tensor, shards: Iterable[Rows]) -> Tensor:
        found = self.module.weight.new_zeros(*ids.shape, self.module.embedding_dim)
        for known, values in shards:
            if len(known):
                is_here = (ids >= known[0]) & (ids <= known[-1])
                places = torch.searchsorted(known, ids[is_here])
                found[is_here] = values[places.to(values.device)].to(found)
        return found


class Shard(NamedTuple):
    table: Table
    first_row: int

    def rows_among(self, wanted: Tensor, weight: Tensor) -> Rows:
        """`wanted` is rising, and may name rows of other shards."""
        ids = wanted[(wanted >= self.first_row) & (wanted < self.first_row + len(weight))]
        return Rows(ids, weight[ids - self.first_row])

"""Variants are the weights that a site can hold. A candidate picks one for each site; the rest hold the source's."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from orcasaq.formats.dtypes import FLOATS, FP8
from orcasaq.formats.quant import Affine
from orcasaq.formats.safetensors import Read
from orcasaq.planning.layout import Layout
from orcasaq.planning.plan import Build
from orcasaq.planning.tensors import ModelTensor
from orcasaq.rounding.kernels.matrices import as_encoded
from orcasaq.rounding.methods import Quantize
from orcasaq.rounding.slabs import decode_slab, quantize_slab
from orcasaq.source.slabs import Slab
from orcasaq.threads import default_threads, map_in_order

from .assembling import Placed, Weights, as_weights, send_matrix, send_stack
from .decoding import Decode, Decoder, Piece
from .sites import Site, stored_shape


class Order(NamedTuple):
    """What a variant is asked for, and what it has to work with."""

    site: Site
    stack: range | None  # Which experts, if the site is theirs.
    layout: Layout
    read: Read  # Serves the site's bytes in the source, from memory.
    decoder: Decoder
    importance: Callable[[ModelTensor], np.ndarray]

    def send(self, placed_by_tensor: Callable[[ModelTensor], Sequence[Placed] | None]) -> Weights:
        """A tensor that gets no pieces is as the source has it."""
        if self.stack is not None:
            placed = placed_by_tensor(self.site.tensor) or self._from_source(self.site.slabs_of(self.stack))
            return send_stack(self.site, placed, self.decoder)
        tensors = []
        for tensor in self.site.tensors:
            its_placed = placed_by_tensor(tensor)
            if its_placed or tensor.is_matrix:
                tensors.append(send_matrix(its_placed or self._from_source(tensor.parts), self.decoder))
            else:
                tensors.append(self._send_as_it_is(tensor))
        return as_weights(self.site, tensors)

    def source_piece(self, slab: Slab) -> Placed:
        codes = slab._replace(transposed=False).encoded(self.read)
        precision = self.layout.dtype if slab.weight.dtype in FP8 else "F32"
        return Placed(slab, Piece(codes, str(slab.weight.stored), precision, slab.transposed))

    def _from_source(self, slabs: Iterable[Slab]) -> list[Placed]:
        return [self.source_piece(slab) for slab in in_pieces(slabs)]

    def _send_as_it_is(self, tensor: ModelTensor) -> Decode:
        """Norms, biases and the like, which are small."""
        weight = tensor.parts[0].weight
        slabs = [slab for slab in Slab.of_weight(weight, by_matrix=False) if slab.rows]
        if weight.scales or weight.dtype in FLOATS:
            parts = [decode_slab(slab, self.read, self.layout.dtype) for slab in slabs]
        else:  # Such as the multipliers of a hash, which float32 can't hold.
            parts = [slab.raw(self.read) for slab in slabs]
        values = np.concatenate(parts) if parts else np.zeros(0, np.float32)
        on_host = torch.from_numpy(values).reshape(stored_shape(tensor))
        return lambda: on_host.to(self.site.device)


class Variant(Hashable, Protocol):
    """A way to get a site's weights. Equal variants give equal weights, which lets candidates share work."""

    def load(self, order: Order) -> Weights:
        """It runs on a thread, ahead of the model."""


Candidate = Mapping[Site, Variant]


@dataclass(frozen=True)
class Source:
    """The release's own weights."""

    def load(self, order: Order) -> Weights:
        return order.send(lambda _: None)


SOURCE = Source()


@dataclass(frozen=True)
class Rounded:
    """The converter's own rounding. There is one action for each of the site's forms, and None leaves it in float."""

    actions: tuple[Quantize | None, ...]

    def load(self, order: Order) -> Weights:
        def rounded_pieces(tensor: ModelTensor) -> list[Placed]:
            placed = []
            for form, action in zip(order.site.forms, self.actions, strict=True):
                if order.stack is not None:
                    slabs = list(order.site.slabs_of(order.stack))
                else:
                    slabs = [part for part in form.parts if part.weight.name == tensor.sources[0]]
                placed += _rounded(order, form, action, in_pieces(slabs))
            return placed

        return order.send(rounded_pieces)


def _rounded(order: Order, form: ModelTensor, action: Quantize | None, slabs: list[Slab]) -> list[Placed]:
    if action is None:
        return [order.source_piece(slab) for slab in slabs]
    importance = order.importance(form)

    def round_slab(slab: Slab) -> Placed:
        (packed,) = quantize_slab(slab, order.read, [action], importance)
        codes = Affine(packed, action.quant) if action.quant.is_affine else as_encoded(packed, action.quant)
        return Placed(slab, Piece(codes, str(slab.weight.stored)))

    return list(map_in_order(round_slab, slabs, default_threads()))


def in_pieces(slabs: Iterable[Slab]) -> list[Slab]:
    pieces = []
    for slab in slabs:
        pieces += [piece for _, piece in slab.pieces()]
    return pieces


def planned_candidate(build: Build, sites: Sequence[Site]) -> dict[Site, Variant]:
    """The weights that `convert` would write for this plan."""
    action_of = {}
    for entry in build.entries:
        if isinstance(entry.action, Quantize):
            action_of[entry.tensor.name] = entry.action
    candidate: dict[Site, Variant] = {}
    for site in sites:
        actions = tuple(action_of.get(form.name) for form in site.forms)
        if any(actions):
            candidate[site] = Rounded(actions)
    return candidate

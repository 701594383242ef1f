"""Variants are the weights that a site can hold. A candidate picks one for each site; the rest hold the source's."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from orcasaq.artifact.reader import BuildReader
from orcasaq.errors import OrcaError
from orcasaq.planning.layout import Layout
from orcasaq.planning.plan import Build
from orcasaq.planning.tensors import ModelTensor
from orcasaq.rounding.importance import importance
from orcasaq.rounding.methods import Quantize
from orcasaq.rounding.slabs import decode_slab, round_trip
from orcasaq.source.slabs import Slab
from orcasaq.threads import default_threads, map_in_order

from .sites import Loaded, Pieces, Site

SLABS_AHEAD = 4  # For each thread. They wait in memory, in float32.


class Variant(Hashable, Protocol):
    """A way to get a site's weights. Equal variants give equal weights, which lets candidates share work."""

    def load(self, site: Site, layout: Layout) -> list[Loaded]: ...


Candidate = Mapping[Site, Variant]


@dataclass(frozen=True)
class Source:
    """The release's own weights."""

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        return site.assemble(_read_pieces(layout, tensor, None) for tensor in site.tensors)


SOURCE = Source()


@dataclass(frozen=True)
class Rounded:
    """The converter's own rounding. There is one action for each of `stored_forms`, and None leaves it in float."""

    actions: tuple[Quantize | None, ...]

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        names = [form.name for form in stored_forms(site, layout)]
        action_of = dict(zip(names, self.actions, strict=True))

        def pieces(tensor: ModelTensor) -> Pieces:
            for form in layout.split(tensor):
                yield from _read_pieces(layout, form, action_of[form.name])

        return site.assemble(map(pieces, site.tensors))


@dataclass(frozen=True)
class Built:
    """What a build on disk holds."""

    reader: BuildReader

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        return site.assemble(self._pieces(layout, tensor) for tensor in site.tensors)

    def differs(self, site: Site, layout: Layout) -> bool:
        """From the source."""
        for tensor in site.tensors:
            for slab, values in self._pieces(layout, tensor):
                original = decode_slab(slab, layout.source.store.read, layout.dtype)
                if not np.array_equal(values, original):
                    return True
        return False

    def _pieces(self, layout: Layout, tensor: ModelTensor) -> Pieces:
        # Our builds hold other tensors as the source gives them, in whatever form the runtime wants.
        is_recoverable = all(form.formula is None for form in layout.split(tensor)) and layout.split(tensor)
        if not is_recoverable or (self.reader.manifest and not tensor.is_matrix):
            yield from _read_pieces(layout, tensor, None)
            return
        forms = self.reader.counterparts(layout, tensor)
        if not forms:
            raise OrcaError(f"{self.reader.checkpoint.store.name} has no {tensor.name}: is it a build of this source?")
        for form in forms:
            for slab, values in self.reader.pieces(form):
                assert isinstance(slab, Slab)
                if form.add_one:  # transformers adds the one itself.
                    values = values - 1
                yield slab, values


def stored_forms(site: Site, layout: Layout) -> list[ModelTensor]:
    """The site's tensors as a quantized build holds them."""
    forms = []
    for tensor in site.tensors:
        forms += layout.split(tensor)
    return forms


def planned_candidate(build: Build, sites: Sequence[Site]) -> dict[Site, Variant]:
    """The weights that `convert` would write for this plan."""
    action_of = {}
    for entry in build.entries:
        if isinstance(entry.action, Quantize):
            action_of[entry.tensor.name] = entry.action
    candidate: dict[Site, Variant] = {}
    for site in sites:
        actions = tuple(action_of.get(form.name) for form in stored_forms(site, build.layout))
        if any(actions):
            candidate[site] = Rounded(actions)
    return candidate


def slab_values(layout: Layout, tensor: ModelTensor, action: Quantize | None) -> Callable[[Slab], np.ndarray]:
    """A function from a slab of the tensor to its float32 values: after the action, or else as in the source."""
    read = layout.source.store.read
    if action is None:
        return lambda slab: decode_slab(slab, read, layout.dtype)
    column_importance = importance(layout, tensor)
    return lambda slab: round_trip(slab, read, action, column_importance)


def _read_pieces(layout: Layout, tensor: ModelTensor, action: Quantize | None) -> Pieces:
    slabs = []
    for part in tensor.parts:
        slabs += [slab for _, slab in part.pieces()]
    values_of = slab_values(layout, tensor, action)
    if len(slabs) == 1:  # As most tensors are. It isn't worth starting a thread.
        yield slabs[0], values_of(slabs[0])
        return
    with closing(map_in_order(values_of, slabs, default_threads(), SLABS_AHEAD)) as values:
        yield from zip(slabs, values)

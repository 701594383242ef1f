"""Variants are the weights that a site can hold. A candidate picks one for each site; the rest hold the source's."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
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
from orcasaq.threads import default_threads

from .sites import Loaded, Pieces, Site

_POOL = ThreadPoolExecutor(default_threads())


class Variant(Hashable, Protocol):
    def load(self, site: Site, layout: Layout) -> list[Loaded]: ...


Candidate = Mapping[Site, Variant]


@dataclass(frozen=True)
class Source:
    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        return site.assemble(_pieces(layout, tensor, None) for tensor in site.tensors)


SOURCE = Source()


@dataclass(frozen=True)
class Rounded:
    """The converter's own rounding. There is one action for each of `stored_forms`."""

    actions: tuple[Quantize | None, ...]

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        actions = dict(zip((form.name for form in stored_forms(site, layout)), self.actions, strict=True))
        return site.assemble(
            chain.from_iterable(_pieces(layout, form, actions[form.name]) for form in layout.split(tensor))
            for tensor in site.tensors
        )


@dataclass(frozen=True)
class Built:
    """What a build on disk holds."""

    reader: BuildReader

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        return site.assemble(self._pieces(layout, tensor) for tensor in site.tensors)

    def differs(self, site: Site, layout: Layout) -> bool:
        read = layout.source.store.read
        pieces = chain.from_iterable(self._pieces(layout, tensor) for tensor in site.tensors)
        return not all(np.array_equal(values, decode_slab(slab, read, layout.dtype)) for slab, values in pieces)

    def _pieces(self, layout: Layout, tensor: ModelTensor) -> Pieces:
        forms = self.reader.counterparts(layout, tensor)
        if not forms:
            raise OrcaError(f"{self.reader.checkpoint.store.name} has no {tensor.name}: is it a build of this source?")
        for form in forms:
            for slab, values in self.reader.pieces(form):
                yield slab, values - 1 if form.add_one else values


def stored_forms(site: Site, layout: Layout) -> list[ModelTensor]:
    """The site's tensors as a quantized build holds them."""
    return [form for tensor in site.tensors for form in layout.split(tensor)]


def planned_candidate(build: Build, sites: Sequence[Site]) -> dict[Site, Variant]:
    """The weights that `convert` would write for this plan."""
    actions = {entry.tensor.name: entry.action for entry in build.entries if isinstance(entry.action, Quantize)}
    chosen = {site: tuple(actions.get(form.name) for form in stored_forms(site, build.layout)) for site in sites}
    return {site: Rounded(its_actions) for site, its_actions in chosen.items() if any(its_actions)}


def slab_values(layout: Layout, tensor: ModelTensor, action: Quantize | None) -> Callable[[Slab], np.ndarray]:
    read = layout.source.store.read
    if action is None:
        return lambda slab: decode_slab(slab, read, layout.dtype)
    column_importance = importance(layout, tensor)
    return lambda slab: round_trip(slab, read, action, column_importance)


def _pieces(layout: Layout, tensor: ModelTensor, action: Quantize | None) -> Pieces:
    slabs = [slab for part in tensor.parts for _, slab in part.pieces()]
    values = slab_values(layout, tensor, action)
    step = 4 * default_threads()  # Bounds how far the threads run ahead.
    for start in range(0, len(slabs), step):
        some = slabs[start : start + step]
        yield from zip(some, _POOL.map(values, some) if len(some) > 1 else map(values, some))

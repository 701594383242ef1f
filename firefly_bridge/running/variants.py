"""Variants are the weights that a site can hold. A candidate picks one for each site; the rest hold the source's."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np

from orcasaq import kernels
from orcasaq.build.reader import BuildReader
from orcasaq.build.run import default_threads
from orcasaq.errors import OrcaError
from orcasaq.formats import Width
from orcasaq.planning.layout import Layout, Tensor
from orcasaq.planning.plan import Build
from orcasaq.rounding import decode_slab, find_gain, importance, is_searched, round_slab
from orcasaq.source.slabs import Slab

from .sites import Loaded, Pieces, Site

_POOL = ThreadPoolExecutor(default_threads())


class Variant(Hashable, Protocol):
    def load(self, site: Site, layout: Layout) -> list[Loaded]: ...


Candidate = Mapping[Site, Variant]


@dataclass(frozen=True)
class Source:
    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        return site.assemble(_pieces(layout, tensor, None, False) for tensor in site.tensors)


SOURCE = Source()


@dataclass(frozen=True)
class Rounded:
    """The converter's own rounding. There is one width for each of `stored_forms`."""

    widths: tuple[Width | None, ...]
    search: bool

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        widths = dict(zip((form.name for form in stored_forms(site, layout)), self.widths, strict=True))
        return site.assemble(
            chain.from_iterable(_pieces(layout, form, widths[form.name], self.search) for form in layout.split(tensor))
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
        return not all(np.array_equal(values, decode_slab(slab, read)) for slab, values in pieces)

    def _pieces(self, layout: Layout, tensor: Tensor) -> Pieces:
        forms = self.reader.counterparts(layout, tensor)
        if not forms:
            raise OrcaError(f"{self.reader.checkpoint.store.name} has no {tensor.name}: is it a build of this source?")
        for form in forms:
            for slab, values in self.reader.pieces(form):
                yield slab, values - 1 if form.add_one else values


def stored_forms(site: Site, layout: Layout) -> list[Tensor]:
    """The site's tensors as a quantized build holds them."""
    return [form for tensor in site.tensors for form in layout.split(tensor)]


def planned_candidate(build: Build, sites: Sequence[Site], search: bool) -> dict[Site, Variant]:
    """The weights that `convert` would write for this plan."""
    search = search and is_searched(build.bits)
    widths = {entry.tensor.name: entry.width for entry in build.entries}
    chosen = {site: tuple(widths.get(form.name) for form in stored_forms(site, build.layout)) for site in sites}
    return {site: Rounded(its_widths, search) for site, its_widths in chosen.items() if any(its_widths)}


def round_trip(layout: Layout, tensor: Tensor, width: Width | None, search: bool) -> Callable[[Slab], np.ndarray]:
    store = layout.source.store
    if width is None:
        return lambda slab: decode_slab(slab, store.read)
    weighting = importance(store, find_gain(layout, tensor), tensor.shape[-1]) if search else None
    return lambda slab: kernels.dequantize(round_slab(slab, store.read, [width], weighting)[0], width)


def _pieces(layout: Layout, tensor: Tensor, width: Width | None, search: bool) -> Pieces:
    slabs = [slab for part in tensor.parts for _, slab in part.pieces()]
    values = round_trip(layout, tensor, width, search)
    step = 4 * default_threads()  # Bounds how far the threads run ahead.
    for start in range(0, len(slabs), step):
        some = slabs[start : start + step]
        yield from zip(some, _POOL.map(values, some) if len(some) > 1 else map(values, some))

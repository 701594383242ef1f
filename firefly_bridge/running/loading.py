"""Reading and rounding weights on threads, ahead of the model. One read of the source serves all variants."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import NamedTuple

from orcasaq.planning.layout import Layout
from orcasaq.rounding.importance import importance
from orcasaq.source.prefetching import read_at_once
from orcasaq.source.slabs import Slab
from orcasaq.stopping import Pool, result_of
from orcasaq.threads import threads_to_read
from orcasaq.verifying.survey import Surveyor

from .assembling import Weights
from .decoding import Decoder
from .sites import Site
from .variants import Order, Variant

_MOST_THREADS = 8
_BYTES_PER_WEIGHT = 1  # Of an encoded variant, roughly.


class Parcel(NamedTuple):
    """Sites that are loaded together, each in all the variants that some candidate needs."""

    variants: Mapping[Site, Sequence[Variant]]
    stack: range | None = None  # Which experts, if the sites are theirs.

    def slabs(self, site: Site) -> list[Slab]:
        if self.stack is not None:
            return list(site.slabs_of(self.stack))
        slabs = []
        for tensor in site.tensors:
            slabs += Slab.of_weight(tensor.parts[0].weight, by_matrix=False)
        return [slab for slab in slabs if slab.rows]

    @property
    def nbytes(self) -> int:
        total = 0
        for site, variants in self.variants.items():
            weights = sum(tensor.size for tensor in site.tensors)
            if self.stack is not None:
                weights = weights * len(self.stack) // site.tensor.shape[0]
            total += weights * len(variants) * _BYTES_PER_WEIGHT
        return total


Delivery = dict[tuple[Site, Variant], Weights]  # A parcel, on the device.


class Loader:
    """With a `surveyor`, what is read also counts toward the source's checksum."""

    def __init__(self, layout: Layout, decoder: Decoder, ahead_bytes: int) -> None:
        self.surveyor: Surveyor | None = None
        self._layout = layout
        self.decoder = decoder
        self._ahead_bytes = ahead_bytes
        self.importance = cache(partial(importance, layout))

    def load(self, parcel: Parcel) -> Delivery:
        slabs = [slab for site in parcel.variants for slab in parcel.slabs(site)]
        spans = []
        for slab in slabs:
            spans += [slab.span, *slab.side_spans()]
        read = read_at_once(self._layout.source.store, spans)
        if self.surveyor:
            self.surveyor.add(slabs, read)
        weights = {}
        for site, variants in parcel.variants.items():
            order = Order(site, parcel.stack, self._layout, read, self.decoder, self.importance)
            for variant in variants:
                weights[site, variant] = variant.load(order)
        return weights

    def stream(self, parcels: Iterable[Parcel], most_ahead: int) -> Generator[Delivery]:
        """In order. Up to `most_ahead` are under way, as many as the budget holds, and always the next one."""
        threads = min(_MOST_THREADS, threads_to_read(self._layout.source.store))
        queued: deque[tuple[Future[Delivery], int]] = deque()

        def is_over_budget(more_bytes: int) -> bool:
            return more_bytes + sum(nbytes for _, nbytes in queued) > self._ahead_bytes

        with Pool(threads) as pool:
            for parcel in parcels:
                nbytes = parcel.nbytes
                while len(queued) > most_ahead or (len(queued) > 1 and is_over_budget(nbytes)):
                    yield result_of(queued.popleft()[0])
                queued.append((pool.submit(self.load, parcel), nbytes))
            while queued:
                yield result_of(queued.popleft()[0])

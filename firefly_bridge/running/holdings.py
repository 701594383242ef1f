"""Which weights are in the model now."""

from collections import OrderedDict
from collections.abc import Iterable

from torch import Tensor

from .assembling import Weights
from .loading import Delivery
from .modules import Loaded
from .sites import Site
from .variants import SOURCE, Candidate, Variant


class Holdings:
    """Every swap of weights goes through it. Variants wait encoded, and one that is in place already costs nothing."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[Site, Variant], Weights] = {}
        self._held: dict[Site, tuple[Variant, list[Loaded]]] = {}
        self._decoded: OrderedDict[tuple[Site, Variant], list[Loaded]] = OrderedDict()

    def receive(self, delivery: Delivery) -> None:
        self._waiting |= delivery

    def values(self, site: Site, candidate: Candidate) -> list[Loaded]:
        variant = candidate.get(site, SOURCE)
        if site not in self._held or self._held[site][0] != variant:
            self._held.pop(site, None)
            site.clear()  # First, so that the old and new weights are never both in memory.
            values = self._decoded.get((site, variant)) or self._waiting[site, variant]()
            self._held[site] = (variant, values)
            if site.targets:
                site.install(values)
        return self._held[site][1]

    def source_weight(self, site: Site) -> Tensor:
        return self.values(site, {})[0].weight

    def install(self, sites: Iterable[Site], candidate: Candidate) -> None:
        for site in sites:
            self.values(site, candidate)

    def install_in_turn(self, site: Site, candidate: Candidate, most_kept: int) -> None:
        """For the head, where several variants take turns on every window. The last few stay decoded."""
        key = (site, candidate.get(site, SOURCE))
        if key in self._decoded:
            self._decoded.move_to_end(key)
        else:
            others = [each for each in self._decoded if each[1] != SOURCE]
            if len(others) >= most_kept:
                del self._decoded[others[0]]
        self._decoded[key] = self.values(site, candidate)

    def put_aside(self, sites: Iterable[Site]) -> None:
        """Free their decoded weights."""
        for site in sites:
            if self._held.pop(site, None):
                site.clear()

    def release(self, sites: Iterable[Site]) -> None:
        """Free all that they have."""
        gone = set(sites)
        self.put_aside(gone)
        self._waiting = {key: weights for key, weights in self._waiting.items() if key[0] not in gone}
        self._decoded = OrderedDict((key, values) for key, values in self._decoded.items() if key[0] not in gone)

"""Which weights are in the model now, and which are kept aside because loading them again would be slow."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from orcasaq.planning.layout import Layout

from .branches import Choice
from .sites import Loaded, Site
from .variants import SOURCE, Candidate, Variant


class Spares:
    """For one layer of a sweep: loaded weights that a later choice needs again. With no choices, it keeps none."""

    def __init__(self, sites: Sequence[Site], choices: Iterable[Choice]) -> None:
        self._kept: dict[tuple[Site, Variant], list[Loaded]] = {}
        self._uses_left: Counter[tuple[Site, Variant]] = Counter()
        for choice in choices:
            self._uses_left.update(zip(sites, choice))

    def take(self, site: Site, variant: Variant) -> list[Loaded] | None:
        self._uses_left[site, variant] -= 1
        return self._kept.pop((site, variant), None)

    def keep_if_needed(self, site: Site, variant: Variant, values: list[Loaded]) -> None:
        if self._uses_left[site, variant] > 0:
            self._kept[site, variant] = values


class _Held(NamedTuple):
    variant: Variant
    values: list[Loaded]


class Holdings:
    """The variant that each site holds. Every swap of weights goes through it, and one that is in place is free."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._held: dict[Site, _Held] = {}
        self._taking_turns: dict[Site, dict[Variant, list[Loaded]]] = defaultdict(dict)

    def install(self, sites: Sequence[Site], candidate: Candidate) -> None:
        for site in sites:
            self._swap(site, candidate.get(site, SOURCE), None)

    def install_choice(self, sites: Sequence[Site], choice: Choice, spares: Spares) -> None:
        for site, variant in zip(sites, choice):
            values = self._swap(site, variant, spares.take(site, variant))
            spares.keep_if_needed(site, variant, values)

    def install_in_turn(self, sites: Sequence[Site], candidate: Candidate) -> None:
        """For the head, where the source and one candidate take turns on every window. Both stay in memory."""
        for site in sites:
            variant = candidate.get(site, SOURCE)
            kept = self._taking_turns[site]
            if variant != SOURCE:
                for earlier in kept.keys() - {SOURCE, variant}:
                    del kept[earlier]
            kept[variant] = self._swap(site, variant, kept.get(variant))

    def release(self, sites: Sequence[Site]) -> None:
        for site in sites:
            if site in self._held:
                del self._held[site]
                site.clear()

    def _swap(self, site: Site, variant: Variant, spare: list[Loaded] | None) -> list[Loaded]:
        if site in self._held and self._held[site].variant == variant:
            return self._held[site].values
        self.release([site])  # First, so that the old and new weights are never both in memory.
        values = spare or variant.load(site, self._layout)
        site.install(values)
        self._held[site] = _Held(variant, values)
        return values

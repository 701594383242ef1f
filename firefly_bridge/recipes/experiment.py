"""Quantizing parts of a model with one scheme, and measuring how far its output moves."""

from collections.abc import Collection, Sequence
from functools import partial

from orcasaq.errors import OrcaError

from ..running.measure import measure
from ..running.sites import Site
from ..running.units import choose_sites, group_sites, layer_matrices
from ..running.variants import Candidate
from ..schemes import Mlx, Scheme
from .treatments import Treated, Treatments, treat
from .workload import Workload

GRANULARITIES = ("layer", "linear", "role")


class Experiment:
    """One scheme tried on one workload. It holds the open model, and counts its measurements.

    The sites that the scheme can quantize are grouped into units, and a search keeps or quantizes a unit whole.
    """

    def __init__(self, workload: Workload, scheme: Scheme, granularity: str = "layer") -> None:
        if granularity not in GRANULARITIES:
            raise OrcaError(f"granularity must be one of {', '.join(GRANULARITIES)}, not {granularity}")
        self.workload = workload
        self.scheme = scheme
        self.granularity = granularity
        self.runner = workload.open_runner(scheme.name)
        self.batches = workload.batches(self.runner)
        self.measurements = 0
        self._treated: dict[Treatments, Treated] = {}

        obstacle_of = partial(scheme.obstacle, layout=self.runner.layout)
        chosen = choose_sites(layer_matrices(self.runner), obstacle_of, f"{scheme.name} can quantize nothing here")
        self.sites = chosen.sites
        self.skipped = {site.name: reason for site, reason in chosen.skipped.items()}
        self.units = self._group_into_units()

    def all_but(self, kept: Collection[str]) -> list[Site]:
        """The sites to quantize if these units are kept."""
        quantized = []
        for unit, sites in self.units.items():
            if unit not in kept:
                quantized += sites
        return quantized

    def candidate(self, quantized: Collection[Site], treatments: Treatments = ()) -> Candidate:
        if not treatments:
            return {site: self.scheme.variant(site, self.runner.layout) for site in quantized}
        if treatments not in self._treated:
            self._treated[treatments] = treat(self.runner, self.sites, self.batches, self.scheme, treatments)
        return dict.fromkeys(quantized, self._treated[treatments])

    def divergences(
        self, selections: Sequence[Collection[Site]], treatments: Treatments = (), label: str = "Measuring"
    ) -> list[float]:
        """One for each selection of sites to quantize."""
        self.measurements += len(selections)
        candidates = [self.candidate(quantized, treatments) for quantized in selections]
        results = measure(self.runner, candidates, self.batches, logits=False, label=label)
        return [result.divergence for result in results]

    def _group_into_units(self) -> dict[str, list[Site]]:
        groups = group_sites(self.sites, self._unit_key)
        if self.granularity == "linear":  # Fused siblings go by the first one's name.
            return {sites[0].name: sites for sites in groups.values()}
        return groups

    def _unit_key(self, site: Site) -> str:
        if self.granularity == "layer":
            return f"layer.{site.tensor.layer}"
        if self.granularity == "role":
            return site.tensor.fine_role
        if isinstance(self.scheme, Mlx):  # MLX can't give fused siblings different widths.
            return self.runner.layout.fused_path(site.tensor)
        return site.name

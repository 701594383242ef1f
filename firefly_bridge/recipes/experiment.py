"""Quantizing parts of a model with one scheme, and measuring how far its output moves."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from orcasaq.errors import OrcaError

from ..running.measure import measure
from ..running.runner import Runner
from ..running.sites import Site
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

        self.sites: list[Site] = []
        self.skipped: dict[str, str] = {}  # Why the scheme can't quantize a site, by the site's name.
        for site in matrix_sites(self.runner):
            if obstacle := scheme.obstacle(site, self.runner.layout):
                self.skipped[site.name] = obstacle
            else:
                self.sites.append(site)
        if not self.sites:
            reason = next(iter(self.skipped.values()), "no matrices")
            raise OrcaError(f"{scheme.name} can quantize nothing here: {reason}")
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
        groups: dict[str, list[Site]] = defaultdict(list)
        for site in self.sites:
            groups[self._unit_key(site)].append(site)
        if self.granularity == "linear":  # Fused siblings go by the first one's name.
            return {sites[0].name: sites for sites in groups.values()}
        return dict(groups)

    def _unit_key(self, site: Site) -> str:
        if self.granularity == "layer":
            return f"layer.{site.tensor.layer}"
        if self.granularity == "role":
            return site.tensor.fine_role
        if isinstance(self.scheme, Mlx):  # MLX can't give fused siblings different widths.
            return self.runner.layout.fused_path(site.tensor)
        return site.name


def matrix_sites(runner: Runner) -> list[Site]:
    """Every matrix inside a decoder layer but the routers, in forward order."""
    sites = []
    for layer_sites in runner.layer_sites:
        sites += [site for site in layer_sites if site.linears and site.tensor.role != "router"]
    position_of = {module: position for position, module in enumerate(runner.model.modules())}
    return sorted(sites, key=lambda site: position_of[site.linears[0]])

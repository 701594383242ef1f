"""Firefly's recipe file. It names registered treatments and holds no code."""

from pathlib import Path
from typing import Any, Literal

from orcasaq.documents import Strict, parse_json, validate
from orcasaq.errors import OrcaError, some

from ..running.sites import Site
from ..schemes import Scheme, parse_scheme
from .experiment import Experiment
from .treatments import PRE_TRANSFORMS, QUANTIZERS, Awq, Treatments, look_up

UNTREATED = "rtn"  # Firefly's name for quantizing with no treatment: round to nearest.


class Intervention(Strict):
    """A treatment as the file names it."""

    name: str
    params: dict[str, Any] = {}


class Recipe(Strict):
    """Which matrices a scheme quantizes, and how they are treated first. An `fqn` is a site's name."""

    model_id: str
    scheme: str
    group_size: int
    granularity: str
    quantize_fqns: list[str]
    kept_fp_fqns: list[str]
    pre_transforms: list[Intervention] = []
    quantizer: Intervention = Intervention(name=UNTREATED)
    provenance: dict[str, Any] = {}
    result: dict[str, Any] | None = None
    recipe_version: Literal[1]

    def parsed_scheme(self) -> Scheme:
        rounding = str(self.provenance.get("rounding", "search"))  # Firefly refuses a new key anywhere else.
        return parse_scheme(self.scheme, self.group_size, rounding)

    def treatments(self) -> Treatments:
        treatments = []
        for transform in self.pre_transforms:
            treatments.append(look_up(PRE_TRANSFORMS, transform.name, transform.params, "pre_transforms"))
        if self.quantizer.name != UNTREATED:
            quantizer = look_up(QUANTIZERS, self.quantizer.name, self.quantizer.params, "quantizer")
            if isinstance(quantizer, Awq) and quantizer.group_size != self.group_size:
                raise OrcaError("the recipe gives awq one group size and the scheme another")
            treatments.append(quantizer)
        return tuple(treatments)

    def quantized_sites(self, experiment: Experiment) -> list[Site]:
        site_named = {site.name: site for site in experiment.sites}
        unknown = [name for name in self.quantize_fqns if name not in site_named]
        if unknown:
            reason = experiment.skipped.get(unknown[0], "the model has no such matrix")
            raise OrcaError(f"the recipe quantizes {some(unknown)}, but {reason}")
        distinct_names = dict.fromkeys(self.quantize_fqns)
        return [site_named[name] for name in distinct_names]


def read_recipe(path: Path) -> Recipe:
    document = parse_json(path.read_bytes(), path)
    return validate(document, Recipe, str(path))

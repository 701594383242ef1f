"""Firefly's recipe file. It names registered treatments and holds no code."""

import hashlib
import sys
from collections.abc import Collection
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

from orcasaq.documents import Strict, json_bytes, parse_json, validate, write_atomically
from orcasaq.errors import OrcaError, some

from ..running.sites import Site
from ..schemes import Mlx, Scheme, parse_scheme
from .study import Study
from .treatments import PRE_TRANSFORMS, QUANTIZERS, Awq, Treatment, look_up


class Step(Strict):
    name: str
    params: dict[str, Any] = {}


class Recipe(Strict):
    model_id: str
    scheme: str
    group_size: int
    granularity: str
    quantize_fqns: list[str]
    kept_fp_fqns: list[str]
    pre_transforms: list[Step] = []
    quantizer: Step = Step(name="rtn")
    provenance: dict[str, Any] = {}
    result: dict[str, Any] | None = None
    recipe_version: Literal[1]

    def parsed_scheme(self) -> Scheme:
        return parse_scheme(self.scheme, self.group_size, str(self.provenance.get("rounding", "search")))

    def treatments(self) -> tuple[Treatment, ...]:
        steps = [look_up(PRE_TRANSFORMS, step.name, step.params, "pre_transforms") for step in self.pre_transforms]
        if self.quantizer.name != "rtn":
            steps.append(look_up(QUANTIZERS, self.quantizer.name, self.quantizer.params, "quantizer"))
        if any(isinstance(step, Awq) and step.group_size != self.group_size for step in steps):
            raise OrcaError("the recipe gives awq one group size and the scheme another")
        return tuple(steps)

    def sites(self, study: Study) -> list[Site]:
        known = {site.name: site for site in study.sites}
        if unknown := [name for name in self.quantize_fqns if name not in known]:
            reason = study.skipped.get(unknown[0], "the model has no such matrix")
            raise OrcaError(f"the recipe quantizes {some(unknown)}, but {reason}")
        return [known[name] for name in dict.fromkeys(self.quantize_fqns)]


def read_recipe(path: Path) -> Recipe:
    return validate(parse_json(path.read_bytes(), path), Recipe, str(path))


class Exports(NamedTuple):
    recipe: Path | None = None
    policy: Path | None = None

    def check(self, study: Study, treatments: tuple[Treatment, ...]) -> None:
        if self.policy:
            study.check_exportable(treatments)

    def write(
        self, study: Study, quantized: Collection[Site], treatments: tuple[Treatment, ...], result: dict[str, Any]
    ) -> None:
        if self.recipe:
            write_atomically(self.recipe, json_bytes(_recipe(study, quantized, treatments, result).model_dump()))
        if self.policy and not quantized:
            print("Every unit stays in float, so there is no policy to export.", file=sys.stderr)
        elif self.policy:
            write_atomically(self.policy, study.policy(quantized, treatments).to_yaml().encode())


def _recipe(
    study: Study, quantized: Collection[Site], treatments: tuple[Treatment, ...], result: dict[str, Any]
) -> Recipe:
    names, setup, scheme = {site.name for site in quantized}, study.setup, study.scheme
    provenance = {
        "dtype": study.runner.dtype_name,
        "device": str(study.runner.device),
        "inputs": setup.inputs.name,
        "inputs_sha256": hashlib.sha256(setup.inputs.read_bytes()).hexdigest()[:16],
        "firefly_version": f"orcasaq {version('orcasaq')}",
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    if isinstance(scheme, Mlx):
        provenance["rounding"] = scheme.rounding.value
    return Recipe(
        model_id=setup.model,
        scheme=scheme.name,
        group_size=scheme.group_size,
        granularity=study.granularity,
        quantize_fqns=sorted(names),
        kept_fp_fqns=sorted({*(site.name for site in study.sites), *study.skipped} - names),
        pre_transforms=[Step(**step.document()) for step in treatments if step.name in PRE_TRANSFORMS],
        quantizer=next((Step(**step.document()) for step in treatments if step.name in QUANTIZERS), Step(name="rtn")),
        provenance=provenance,
        result=result,
        recipe_version=1,
    )

"""Writing what a verb chose: as a recipe for Firefly, and as a policy for `convert`."""

import hashlib
from collections.abc import Collection
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from orcasaq.documents import json_bytes, write_atomically
from orcasaq.progress import tell

from ..running.sites import Site
from ..schemes import Mlx
from .experiment import Experiment
from .files import UNTREATED, Intervention, Recipe
from .policies import plan_build, require_mlx
from .treatments import PRE_TRANSFORMS, Treatments


class Exports(NamedTuple):
    """The files that the user asked for."""

    recipe: Path | None = None
    policy: Path | None = None

    def check(self, experiment: Experiment, treatments: Treatments) -> None:
        """Refuses before a search what `write` would refuse after it."""
        if self.policy:
            require_mlx(experiment.scheme, treatments)

    def write(
        self, experiment: Experiment, quantized: Collection[Site], treatments: Treatments, result: dict[str, Any]
    ) -> None:
        if self.recipe:
            recipe = _make_recipe(experiment, quantized, treatments, result)
            write_atomically(self.recipe, json_bytes(recipe.model_dump()))
        if not self.policy:
            return
        if not quantized:
            tell("Every unit stays in float, so there is no policy to export.")
            return
        scheme = require_mlx(experiment.scheme, treatments)
        build = plan_build(experiment.runner.layout, scheme, quantized)
        write_atomically(self.policy, build.policy.to_yaml().encode())


def _make_recipe(
    experiment: Experiment, quantized: Collection[Site], treatments: Treatments, result: dict[str, Any]
) -> Recipe:
    quantized_names = {site.name for site in quantized}
    all_names = {site.name for site in experiment.sites}
    all_names.update(experiment.skipped)
    pre_transforms = []
    quantizer = Intervention(name=UNTREATED)
    for treatment in treatments:
        intervention = Intervention(name=treatment.name, params=treatment.model_dump(mode="json"))
        if treatment.name in PRE_TRANSFORMS:
            pre_transforms.append(intervention)
        else:
            quantizer = intervention
    return Recipe(
        model_id=experiment.workload.model,
        scheme=experiment.scheme.name,
        group_size=experiment.scheme.group_size,
        granularity=experiment.granularity,
        quantize_fqns=sorted(quantized_names),
        kept_fp_fqns=sorted(all_names - quantized_names),
        pre_transforms=pre_transforms,
        quantizer=quantizer,
        provenance=_provenance(experiment),
        result=result,
        recipe_version=1,
    )


def _provenance(experiment: Experiment) -> dict[str, str]:
    inputs = experiment.workload.inputs
    provenance = {
        "dtype": experiment.runner.dtype_name,
        "device": str(experiment.runner.device),
        "inputs": inputs.name,
        "inputs_sha256": hashlib.sha256(inputs.read_bytes()).hexdigest()[:16],
        "firefly_version": f"orcasaq {version('orcasaq')}",
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    if isinstance(experiment.scheme, Mlx):
        provenance["rounding"] = experiment.scheme.rounding.value
    return provenance

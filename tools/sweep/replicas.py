"""A tiny release on disk, with its oracle. Nothing here uses the converter."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import BaseModel

from .measures import logit_error, one_line, tensor_errors
from .recipes import Oracle, Recipe, architectures, lines, sizes
from .releases import Release
from .runtimes import RUNTIMES, Loaded

# The runtimes transpose this half of `kv_b_proj`, so the source's groups run along the wrong axis to be copied.
_TRANSPOSED_BY_RUNTIMES = "embed_q.weight"


class Evidence(BaseModel):
    """What the runtimes made of a replica."""

    fingerprint: str
    loaders: list[str] = []  # Those that run the control.
    judges: list[str] = []  # Those that also agree with the oracle.
    controls: dict[str, str] = {}  # By runtime: how its load of the control compares with the oracle.
    exact_bits: dict[str, dict[str, int]] = {}  # By runtime and tensor: the width from which a build must copy it.


@dataclass(frozen=True)
class Replica:
    name: str
    recipe: Recipe
    folder: Path

    @property
    def source(self) -> Path:
        """The release, in its official encoding and names."""
        return self.folder / "source"

    @property
    def control(self) -> Path:
        """The same values in float32, as the runtimes load them."""
        return self.folder / "control"

    @cached_property
    def logits(self) -> np.ndarray | None:
        """The oracle's, for `runtimes.TOKEN_IDS`. None where no forward pass can run."""
        path = self.folder / "logits.npy"
        return np.load(path) if path.exists() else None

    @cached_property
    def evidence(self) -> Evidence:
        return Evidence.model_validate_json((self.folder / "evidence.json").read_text())

    def own_load(self, runtime: str) -> str:
        """How a judge's own load of the source compares with the control. It is a check of the replica."""
        try:
            loaded = Loaded(self.source, runtime)
            findings = [] if self.logits is None else [f"logits {logit_error(loaded.logits(), self.logits):.0e}"]
        except Exception as error:
            return one_line(error)
        errors = tensor_errors(loaded.held().values, Loaded(self.control, runtime).held().values)
        return ", ".join([*findings, f"worst tensor {max(errors.values()):.0e}"])


def architecture_replica(model_type: str, root: Path, *, fp8: bool = False) -> Replica:
    """In a folder of its own under `root`. One that is already there is reused."""
    recipe = architectures()[model_type]
    if fp8:
        return _replica(f"{model_type}+fp8", recipe.in_block_fp8(), root)
    return _replica(model_type, recipe, root)


def line_replica(name: str, root: Path) -> Replica:
    """In a folder of its own under `root`. One that is already there is reused."""
    return _replica(name, lines()[name], root)


def _replica(name: str, recipe: Recipe, root: Path) -> Replica:
    replica = Replica(name, recipe, root / name)
    record = replica.folder / "evidence.json"
    if record.exists() and json.loads(record.read_text()).get("fingerprint") == _fingerprint(recipe):
        return replica
    for stale in (replica.source, replica.control):
        shutil.rmtree(stale, ignore_errors=True)
    for stale in (record, replica.folder / "logits.npy"):
        stale.unlink(missing_ok=True)
    with TemporaryDirectory() as scratch:
        release = Release(recipe, Path(scratch, "saved"))
        release.write_source(replica.source)
        release.write_control(replica.control)
        _save_logits(replica, release)
        evidence = _try_controls(replica)
        if release.can_be_copied:
            markers = Path(scratch, "markers")
            release.write_markers(markers)
            evidence.exact_bits = {runtime: _marked_widths(markers, runtime) for runtime in evidence.judges}
    record.write_text(evidence.model_dump_json(indent=1))
    return replica


def _fingerprint(recipe: Recipe) -> str:
    """Of all that shapes a replica, to tell when a kept one is stale."""
    package = Path(__file__).parent
    code = [path.read_text() for path in [*sorted(package.glob("*.py")), package.with_name("encode_packed.py")]]
    versions = [version(name) for name in ("transformers", *RUNTIMES)]
    facts = [recipe.model_dump_json(), sizes().model_dump_json()]
    return hashlib.sha256("".join([*code, *versions, *facts]).encode()).hexdigest()


def _save_logits(replica: Replica, release: Release) -> None:
    if replica.recipe.oracle is Oracle.TRANSFORMERS:
        np.save(replica.folder / "logits.npy", release.transformers_logits())
    elif replica.recipe.oracle is Oracle.RUNTIME:
        np.save(replica.folder / "logits.npy", Loaded(replica.control, replica.recipe.runtime).logits())


def _try_controls(replica: Replica) -> Evidence:
    evidence = Evidence(fingerprint=_fingerprint(replica.recipe))
    expected = replica.logits
    for runtime in RUNTIMES:
        try:
            loaded = Loaded(replica.control, runtime)
            error = 0.0 if expected is None else logit_error(loaded.logits(), expected)
        except Exception as failure:
            evidence.controls[runtime] = one_line(failure)
            continue
        evidence.controls[runtime] = "loads" if expected is None else f"logits {error:.0e}"
        evidence.loaders.append(runtime)
        if error < replica.recipe.logit_limit:
            evidence.judges.append(runtime)
    return evidence


def _marked_widths(markers: Path, runtime: str) -> dict[str, int]:
    values = Loaded(markers, runtime).held().values
    marked = [name for name, value in values.items() if value.ndim > 1 and np.isin(value, (4, 8)).all()]
    return {name: int(values[name].max()) for name in marked if not name.endswith(_TRANSPOSED_BY_RUNTIMES)}

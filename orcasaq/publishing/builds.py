"""What publishing knows of a finished build."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..build.manifest import EVALUATION, EVALUATION_PLOT, MANIFEST, read_evaluation, read_manifest
from ..documents import validate
from ..errors import OrcaError
from ..verification import find_builds

Interval = tuple[float, float]


class Text(BaseModel):
    name: str
    tokens: int


class Evaluation(BaseModel):
    """The part of an evaluation that a card shows."""

    text: Text
    source_perplexity: float
    perplexity: float
    perplexity_change: float
    perplexity_change_interval: Interval
    kl_mean: float
    kl_mean_interval: Interval
    kl_p99: float
    kl_p99_interval: Interval
    top1: float
    top1_interval: Interval


@dataclass(frozen=True, eq=False)
class Finished:
    folder: Path
    manifest: dict[str, Any]
    evaluation: Evaluation | None
    files: tuple[str, ...]

    @property
    def bits(self) -> int:
        return self.manifest["bits"]

    @property
    def source(self) -> dict[str, Any]:
        return self.manifest["source"]

    @property
    def hub_source(self) -> str | None:
        return self.source["name"] if "/" in self.source["name"] else None


def read_finished(folder: Path) -> Finished:
    manifest = read_manifest(folder)
    if manifest is None:
        raise OrcaError(f"{folder} has no {MANIFEST}, so it is not a finished OrcaSAQ build")
    files, evaluation = [*manifest["files"], MANIFEST], None
    if measured := read_evaluation(folder):
        evaluation = validate(measured, Evaluation, str(folder / EVALUATION))
        files += [name for name in (EVALUATION, EVALUATION_PLOT) if (folder / name).is_file()]
    return Finished(folder, manifest, evaluation, tuple(files))


def find_finished(out: str | Path) -> list[Finished]:
    """The builds in OUT: one source, and each width once."""
    builds = [read_finished(folder) for folder in find_builds(out)]
    by_width: dict[int, Finished] = {}
    for build in builds:
        if build.source != builds[0].source:
            raise OrcaError(f"{builds[0].folder} and {build.folder} have different sources: publish them one by one")
        if (first := by_width.setdefault(build.bits, build)) is not build:
            raise OrcaError(f"{first.folder} and {build.folder} are both {build.bits}-bit: publish them one by one")
    return builds

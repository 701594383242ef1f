"""What publishing knows of a finished build."""

from dataclasses import dataclass
from pathlib import Path

from ..artifact.evaluation import EVALUATION, EVALUATION_PLOT, Evaluation, read_evaluation
from ..artifact.manifest import MANIFEST, Manifest, SourceRecord, read_manifest
from ..artifact.naming import find_builds
from ..errors import OrcaError


@dataclass(frozen=True, eq=False)
class Finished:
    folder: Path
    manifest: Manifest
    evaluation: Evaluation | None
    files: tuple[str, ...]

    @property
    def bits(self) -> int:
        return self.manifest.bits

    @property
    def source(self) -> SourceRecord:
        return self.manifest.source

    @property
    def hub_source(self) -> str | None:
        return self.source.name if "/" in self.source.name else None


def read_finished(folder: Path) -> Finished:
    manifest = read_manifest(folder)
    if manifest is None:
        raise OrcaError(f"{folder} has no {MANIFEST}, so it is not a finished OrcaSAQ build")
    files = [*manifest.files, MANIFEST]
    if evaluation := read_evaluation(folder):
        files += [name for name in (EVALUATION, EVALUATION_PLOT) if (folder / name).is_file()]
    return Finished(folder, manifest, evaluation, tuple(files))


def find_finished(out: str | Path) -> list[Finished]:
    """The builds in OUT: one source, and each width once."""
    builds = [read_finished(folder) for folder in find_builds(out)]
    by_width: dict[int, Finished] = {}
    for build in builds:
        if not build.source.is_same_release(builds[0].source):
            raise OrcaError(f"{builds[0].folder} and {build.folder} have different sources: publish them one by one")
        if (first := by_width.setdefault(build.bits, build)) is not build:
            raise OrcaError(f"{first.folder} and {build.folder} are both {build.bits}-bit: publish them one by one")
    return builds

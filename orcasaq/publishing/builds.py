"""The builds on this machine that are to be published."""

from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from ..artifact.evaluation import EVALUATION, read_evaluation
from ..artifact.manifest import MANIFEST, Manifest, read_manifest
from ..artifact.naming import AUDIT_PAGE, find_builds
from ..artifact.reader import family_of
from ..documents import parse_json
from ..errors import OrcaError
from ..runtimes.check import Loading, check_finished
from ..source.checkpoint import CONFIG
from ..source.folder import Folder
from ..source.side_files import has_tokenizer
from .chance import reason_to_withhold
from .widths import Width


@dataclass(frozen=True, eq=False)
class LocalBuild(Width):
    """A width whose files are uploaded. Its folder is only ever read."""

    folder: Path

    @property
    def files(self) -> list[str]:
        """Never the plot that `eval` left, which shows whatever else was evaluated with this build."""
        names = [*self.manifest.files, MANIFEST]
        if self.evaluation:
            names.append(EVALUATION)
        if self.has_audit:
            names.append(AUDIT_PAGE)
        return names


def find_publishable(out: str | Path) -> dict[Path, Manifest]:
    """The builds in `out` by folder: one source, and each width once. It reads only manifests, so it refuses early."""
    manifests = {}
    for folder in find_builds(out):
        manifests[folder] = _publishable_manifest(folder)
    for first, second in combinations(manifests, 2):
        if not manifests[first].source.is_same_release(manifests[second].source):
            raise OrcaError(f"{first} and {second} have different sources: publish them one by one")
        if manifests[first].name == manifests[second].name:
            raise OrcaError(f"{first} and {second} are both {manifests[first].label}: publish them one by one")
    return manifests


def read_local_build(folder: Path, manifest: Manifest) -> LocalBuild:
    """For a build that has been verified."""
    notes = []
    evaluation = read_evaluation(folder)
    if evaluation and (reason := reason_to_withhold(evaluation, Folder(folder))):
        evaluation = None
        notes.append(f"The {manifest.label} build's evaluation is left off the card and isn't uploaded: {reason}.")
    runtime = manifest.runtime
    checked = manifest.checked
    if runtime is None:
        loading = _ask_runtimes(folder, manifest)
        runtime = loading.runtime
        checked = loading.checked
        if runtime is None:
            notes.append(f"The card gives no command to run the {manifest.label} build. {loading.note}")
    has_audit = (folder / AUDIT_PAGE).is_file() and not (folder / AUDIT_PAGE).is_symlink()
    return LocalBuild(manifest, evaluation, runtime, tuple(checked), has_audit, tuple(notes), folder)


def refuse_collapsed(builds: list[LocalBuild]) -> None:
    findings = []
    for build in builds:
        if build.evaluation and build.evaluation.has_collapsed:
            change = build.evaluation.perplexity_change
            findings.append(f"{build.folder} has a KL of {build.evaluation.kl_mean:.2f}, and perplexity {change:+.0%}")
    if findings:
        raise OrcaError(
            f"quality has collapsed: {'; '.join(findings)}. Leave it out, or convert it again with --rounding "
            "calibrated or more bits. --allow-collapsed publishes it regardless"
        )


def _publishable_manifest(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    if manifest is None:
        raise OrcaError(f"{folder} has no {MANIFEST}, so it is not a finished OrcaSAQ build")
    if not has_tokenizer(manifest.files):
        raise OrcaError(
            f"{folder} was made without a tokenizer, so nobody could run it. Add one to the source and convert it again"
        )
    return manifest


def _ask_runtimes(folder: Path, manifest: Manifest) -> Loading:
    path = folder / CONFIG
    config = parse_json(path.read_bytes(), path)
    has_tower = any(role.role == "vision" for role in manifest.summary.roles)
    return check_finished(folder, family_of(manifest, config["model_type"]), has_tower)

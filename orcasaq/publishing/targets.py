"""Which repo and path each file goes to."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..errors import OrcaError
from .builds import LocalBuild
from .series import Series
from .widths import Width


@dataclass(frozen=True)
class Target:
    """A repo, and the builds that go to it: one at its root, or each in a folder of its own."""

    repo: str
    builds: tuple[LocalBuild, ...]
    in_folders: bool

    @property
    def name(self) -> str:
        """Without the owner."""
        return self.repo.partition("/")[2]

    def prefix(self, width: Width) -> str:
        """What the paths of a width's files start with in the repo."""
        return f"{width.manifest.name}/" if self.in_folders else ""

    @property
    def files(self) -> dict[str, Path]:
        """The builds' files, by their path in the repo."""
        files = {}
        for build in self.builds:
            for name in build.files:
                files[self.prefix(build) + name] = build.folder / name
        return files


def choose_targets(builds: list[LocalBuild], repo: str, layout: str) -> list[Target]:
    if layout == "folders":
        return [Target(repo, tuple(builds), in_folders=True)]
    series = series_of(builds, repo)
    targets = []
    for build in builds:
        own_repo = series.repo_of(build.manifest.name)
        check_repo_id(own_repo)  # The ending may have made it too long.
        targets.append(Target(own_repo, (build,), in_folders=False))
    return targets


def series_of(builds: list[LocalBuild], repo: str) -> Series:
    return Series.of(repo, [build.manifest.name for build in builds])


def check_layout(layout: str) -> None:
    if layout not in ("repos", "folders"):
        raise OrcaError(f"layout must be repos or folders, not {layout}")


def check_repo_id(repo: str) -> None:
    if repo.count("/") != 1:
        raise OrcaError(f"{repo!r} is not a Hub id such as owner/name")
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise OrcaError(str(error)) from error

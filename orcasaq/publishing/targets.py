"""Which repo and path each file goes to."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..errors import OrcaError
from .builds import Finished


@dataclass(frozen=True)
class Target:
    repo: str
    builds: tuple[Finished, ...]
    in_folders: bool

    def prefix(self, build: Finished) -> str:
        return f"{build.bits}bit/" if self.in_folders else ""

    @property
    def files(self) -> dict[str, Path]:
        return {self.prefix(build) + name: build.folder / name for build in self.builds for name in build.files}


def choose_targets(builds: list[Finished], repo: str, layout: str) -> list[Target]:
    if layout not in ("repos", "folders"):
        raise OrcaError(f"layout must be repos or folders, not {layout}")
    check_repo_id(repo)
    if layout == "folders":
        return [Target(repo, tuple(builds), in_folders=True)]
    stem = repo.removesuffix(f"-{builds[0].bits}bit") if len(builds) == 1 else repo
    return [Target(check_repo_id(f"{stem}-{build.bits}bit"), (build,), in_folders=False) for build in builds]


def check_repo_id(repo: str) -> str:
    if repo.count("/") != 1:
        raise OrcaError(f"{repo!r} is not a Hub id such as owner/name")
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise OrcaError(str(error)) from error
    return repo

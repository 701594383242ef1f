"""Looking over an output folder: what is built there already, and whether there is room for the rest."""

import re
import shutil
from pathlib import Path
from typing import Any

from ..artifact.checksums import damaged_files
from ..artifact.manifest import Settings, read_manifest
from ..artifact.naming import BUILD_NAME, JOURNAL
from ..documents import digest
from ..errors import OrcaError, some
from ..planning.plan import Build, Plan
from ..planning.tracing.trace import LAYOUT
from ..source.checkpoint import CONFIG
from ..verifying.identity import SourceIdentity

START_AGAIN = "Give another folder, or delete this one to start again"
_CLUTTER = re.compile(rf"\.DS_Store|\._.*|lost\+found|{JOURNAL}")
_SETTING_NAMES = {"orcasaq": "OrcaSAQ version", "bits": "width"}


def build_folders(plan: Plan, out: Path) -> dict[str, Path]:
    """By build name."""
    if len(plan.builds) == 1:
        return {plan.builds[0].name: out}
    return {build.name: out / build.name for build in plan.builds}


def refuse_other_contents(plan: Plan, out: Path) -> None:
    """For a job that hasn't begun: OUT may hold finished builds, and nothing else."""
    if len(plan.builds) > 1:
        others = [name for name in _contents(out) if not BUILD_NAME.fullmatch(name)]
        if others:
            raise OrcaError(f"{out} already holds {some(others)}. Give a new or empty folder")
    for folder in build_folders(plan, out).values():
        if not is_finished(folder):
            refuse_unless_empty(folder)


def refuse_unless_empty(folder: Path) -> None:
    if folder.exists() and (contents := _contents(folder)):
        raise OrcaError(f"{folder} is not empty: it holds {some(contents)}. Give a new or empty folder")


def is_finished(folder: Path) -> bool:
    return (folder / CONFIG).exists()


def refuse_other_build(folder: Path, plan: Plan, settings: Settings, identity: SourceIdentity) -> None:
    """A finished build counts only if it is this one, and is whole."""
    manifest = read_manifest(folder)
    if manifest is None:
        return refuse_unless_empty(folder)
    if changed := differences(manifest.model_dump(), settings.model_dump()):
        raise OrcaError(f"{folder} holds a build with a different {some(changed)}. {START_AGAIN}")
    if problems := damaged_files(folder, manifest):
        raise OrcaError(f"{folder} holds a build, but {problems[0]}. {START_AGAIN}")
    same_config = manifest.source.config == digest(plan.layout.source.config)
    if not (same_config and _holds_side_files(folder, plan) and identity.has_weights_of(manifest.source)):
        raise OrcaError(f"{folder} holds a build with a different source. {START_AGAIN}")


def differences(found: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """The settings that differ, as users know them."""
    return [_SETTING_NAMES.get(key, key) for key in wanted if found.get(key) != wanted[key]]


def refuse_full_disk(plan: Plan, folders: dict[Build, Path], out: Path) -> None:
    needed = len(folders) * sum(map(len, plan.side_files.values()))
    for build, folder in folders.items():
        for shard in build.shards:
            path = folder / shard.file
            allocated = path.stat().st_blocks * 512 if path.exists() else 0
            needed += max(0, shard.size - allocated)
    free = shutil.disk_usage(out).free
    if needed > free:
        raise OrcaError(f"not enough disk space at {out}: {needed:,} bytes are needed and {free:,} are free")


def _holds_side_files(folder: Path, plan: Plan) -> bool:
    for name, data in plan.side_files.items():
        path = folder / name
        if name == LAYOUT:  # It isn't the source's, and a build from an earlier runtime's trace is still this build.
            continue
        if not path.is_file() or path.read_bytes() != data:
            return False
    return True


def _contents(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))

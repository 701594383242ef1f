"""Looking over an output folder: what is built there already, what may be replaced, and whether there is room."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..artifact.checksums import damaged_files
from ..artifact.evaluation import EVALUATION, EVALUATION_PLOT
from ..artifact.manifest import MANIFEST, Manifest, Settings, read_manifest
from ..artifact.naming import AUDIT_FOLDER, AUDIT_PAGE, BUILD_NAME, CONFIG, JOURNAL, REPLACED, builds_in
from ..documents import digest
from ..errors import OrcaError, some
from ..planning.plan import Build, Plan
from ..planning.tracing.trace import LAYOUT
from ..source.checkpoint import INDEX
from ..verifying.identity import SourceIdentity

START_AGAIN = "Give another folder, or add --force to replace it"
_CLUTTER = re.compile(rf"\.DS_Store|\._.*|lost\+found|{JOURNAL}|{REPLACED}|{AUDIT_FOLDER}")
_SHARDS = "model*.safetensors"
_SETTING_NAMES = {"orcasaq": "OrcaSAQ version", "bits": "width", "target": "Mac or size", "mtp": "choice of MTP layers"}


class Destination:
    """OUT, for one plan. Only files that OrcaSAQ wrote are ever taken away.

    Its checks also note what is to be replaced, and `take_away_replaced` alone changes anything.
    """

    def __init__(self, plan: Plan, out: Path, force: bool, identity: SourceIdentity) -> None:
        self._plan = plan
        self._out = out
        self._force = force
        self._identity = identity
        self._resumed: set[Path] = set()  # Folders that this same job began.
        self._replaced: dict[Path, list[Path]] = {}  # The files to delete, by folder.

    def claim_unfinished(self, folders: list[Path], keep: bool) -> None:
        """Those that an earlier run was writing. With `keep`, this run carries on with them."""
        for folder in folders:
            if not self._is_own(folder) or not folder.is_dir() or (folder / CONFIG).exists():
                continue
            if keep:
                self._resumed.add(folder)
            else:
                self._replaced[folder] = self._likely_files(folder)

    def build_folders(self) -> dict[str, Path]:
        """By build name. One build goes in OUT itself, unless that is a folder of builds."""
        if self._is_folder_of_builds():
            return {build.name: self._out / build.name for build in self._plan.builds}
        return {self._plan.builds[0].name: self._out}

    def refuse_other_contents(self) -> None:
        """A folder of builds holds those of one source. A new one holds nothing else."""
        if not self._is_folder_of_builds():
            return
        if manifest := read_manifest(self._out):
            if not self._force:
                raise OrcaError(f"{self._out} holds one build, and is not a folder of builds. {START_AGAIN}")
            self._replaced[self._out] = _files_of(self._out, list(manifest.files))
        neighbours = [folder for folder in builds_in(self._out) if (folder / MANIFEST).exists()]
        others = [name for name in _contents(self._out) if not BUILD_NAME.fullmatch(name)]
        is_ours = neighbours or self._resumed or self._replaced
        if others and (not is_ours or (CONFIG in others and not manifest)):
            raise OrcaError(f"{self._out} already holds {some(others)}. Give a new or empty folder")
        for folder in set(neighbours).difference(self.build_folders().values()):
            if (its_manifest := read_manifest(folder)) and not self._looks_like_source(its_manifest):
                raise OrcaError(f"{folder} holds a build with a different source. Give another folder")

    def refuse_other_settings(self, settings: Settings) -> None:
        """For a build whose policy isn't known yet."""
        folder = self.build_folders()[settings.name]
        manifest = None if self._force else read_manifest(folder)
        if manifest and (changed := differences(manifest.model_dump(), before_a_fit(settings))):
            raise OrcaError(f"{folder} holds a build with a different {some(changed)}. {START_AGAIN}")

    def needs_writing(self, folder: Path, settings: Settings) -> bool:
        """False if it holds this very build, whole. Raises if it holds anything else that has to stay."""
        if folder in self._resumed or not folder.exists():
            return True
        if self._force and _has_damaged_manifest(folder):
            self._replaced[folder] = self._likely_files(folder)
        if folder not in self._replaced:
            manifest = read_manifest(folder)
            if manifest is None:
                if contents := [name for name in _contents(folder) if folder / name not in self._replaced]:
                    raise OrcaError(f"{folder} is not empty: it holds {some(contents)}. Give a new or empty folder")
                return True
            fault = self._fault_of(folder, manifest, settings)
            if fault is None:
                return False
            if not self._force:
                raise OrcaError(f"{folder} holds {fault}. {START_AGAIN}")
            self._replaced[folder] = _files_of(folder, list(manifest.files))
        self._refuse_files_in_the_way(folder)
        return True

    def refuse_full_disk(self, folders: dict[Build, Path]) -> None:
        needed = self._needed_bytes(folders)
        free = shutil.disk_usage(self._out).free
        for files in self._replaced.values():
            free += sum(map(_allocated, files))
        if needed > free:
            raise OrcaError(f"not enough disk space at {self._out}: {needed:,} bytes are needed and {free:,} are free")

    def take_away_replaced(self, folders: dict[Build, Path]) -> None:
        """A finished build is only set aside, in case this job fails. If there is no room, its manifest alone is."""
        has_room = self._needed_bytes(folders) <= shutil.disk_usage(self._out).free
        for folder, files in self._replaced.items():
            is_finished = folder / MANIFEST in files
            for file in files:
                if is_finished and (has_room or file.name == MANIFEST):
                    kept = folder / REPLACED / file.relative_to(folder)
                    kept.parent.mkdir(parents=True, exist_ok=True)
                    file.replace(kept)
                else:
                    file.unlink()
            if folder != self._out:
                with suppress(OSError):  # It stays if anything is left in it.
                    folder.rmdir()

    def set_aside(self) -> list[Path]:
        folders = dict.fromkeys([self._out, *self.build_folders().values()])
        return [folder / REPLACED for folder in folders if (folder / REPLACED).is_dir()]

    def _needed_bytes(self, folders: dict[Build, Path]) -> int:
        needed = len(folders) * sum(map(len, self._plan.side_files.values()))
        for build, folder in folders.items():
            for shard in build.shards:
                written = _allocated(folder / shard.file) if folder in self._resumed else 0
                needed += max(0, shard.size - written)
        return needed

    def _likely_files(self, folder: Path) -> list[Path]:
        """Of a build of ours whose manifest can't say."""
        return _files_of(folder, [*self._plan.side_files, *(path.name for path in folder.glob(_SHARDS))])

    def _is_own(self, folder: Path) -> bool:
        return folder == self._out or (folder.parent == self._out and bool(BUILD_NAME.fullmatch(folder.name)))

    def _is_folder_of_builds(self) -> bool:
        if len(self._plan.builds) > 1:
            return True
        is_one_build = self._out in self._resumed or (self._out / CONFIG).exists()
        staying = [folder for folder in builds_in(self._out) if folder not in self._replaced]
        return bool(staying) and not is_one_build

    def _fault_of(self, folder: Path, manifest: Manifest, settings: Settings) -> str | None:
        if changed := differences(manifest.model_dump(), settings.model_dump()):
            return f"a build with a different {some(changed)}"
        if problems := damaged_files(folder, manifest):
            return f"a build, but {problems[0]}"
        looks_alike = self._looks_like_source(manifest) and self._holds_side_files(folder)
        if not (looks_alike and self._identity.has_weights_of(manifest.source)):
            return "a build with a different source"
        return None

    def _looks_like_source(self, manifest: Manifest) -> bool:
        source = self._plan.layout.source
        return manifest.source.config == digest(source.config) and manifest.source.fingerprint == source.fingerprint

    def _holds_side_files(self, folder: Path) -> bool:
        for name, data in self._plan.side_files.items():
            path = folder / name
            if name == LAYOUT:  # It isn't the source's, and a build from an earlier runtime's trace is still this one.
                continue
            if not path.is_file() or path.read_bytes() != data:
                return False
        return True

    def _refuse_files_in_the_way(self, folder: Path) -> None:
        """A person's own files stay, unless the new build would overwrite them, or mlx-lm would load them with it."""
        wanted = {folder / name for name in self._plan.side_files} | set(folder.glob(_SHARDS))
        in_the_way = sorted(path.name for path in wanted.difference(self._replaced[folder]) if path.exists())
        if in_the_way:
            raise OrcaError(f"{folder} holds {some(in_the_way)}, which OrcaSAQ didn't write. Move that away first")


def differences(found: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """The settings that differ, as users know them."""
    return [_SETTING_NAMES.get(key, key) for key in wanted if found.get(key) != wanted[key]]


def before_a_fit(settings: Settings) -> dict[str, Any]:
    """Those that an audit can't change. With other widths, a source that was only copied may be rounded."""
    return settings.model_dump(exclude={"policy", "rounding"})


def _has_damaged_manifest(folder: Path) -> bool:
    try:
        read_manifest(folder)
    except OrcaError:
        return True
    return False


def _files_of(folder: Path, names: list[str]) -> list[Path]:
    """A build's files, in an order to delete them in: without its config it doesn't load, and its manifest goes last.

    A manifest may come from anywhere, so no name leads out of the folder.
    """
    files = []
    for name in dict.fromkeys([CONFIG, INDEX, EVALUATION, EVALUATION_PLOT, AUDIT_PAGE, *names, MANIFEST]):
        path = folder / name
        is_inside = path.is_relative_to(folder) and path.parent.resolve().is_relative_to(folder.resolve())
        if is_inside and path.is_file():
            files.append(path)
    return files


def _allocated(path: Path) -> int:
    return path.lstat().st_blocks * 512 if path.exists() else 0


def _contents(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))

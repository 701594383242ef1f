"""One conversion's hold on its output folder, from the first check to config.json."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ..documents import digest
from ..errors import OrcaError, some
from ..planning.plan import Build, Plan
from ..source.checkpoint import CONFIG
from .checksums import damaged_files
from .journal import JOURNAL, Journal
from .manifest import describe_job, finish_build, read_manifest
from .units import Checksums, flush

COMMIT_SECONDS = 0.1  # Flushing often also keeps few pages dirty, which measured faster.
_CLUTTER = re.compile(rf"\.DS_Store|\._.*|lost\+found|{JOURNAL}")
_ELSEWHERE = "Give another folder, or delete this one to start again"


class Job:
    def __init__(self, plan: Plan, out: Path, journal: Journal, descriptions: dict[Build, dict[str, Any]]) -> None:
        self.plan, self.out, self.journal, self._descriptions = plan, out, journal, descriptions
        self._modified = plan.layout.source.modified()
        # Units are numbered in the order of the source's bytes, so a resharded source is another job.
        self._shards = digest([self._modified, sorted(plan.layout.source.tensors.values())])
        self._finished: dict[str, Checksums] = {}
        self._committed = time.monotonic()
        folders = build_folders(plan, out)
        identity = {"builds": list(descriptions.values()), "shards": self._shards}
        if journal.job:
            self._refuse_other_job(journal.job)
            self.folders = {build: folder for build, folder in folders.items() if build.bits in journal.job["pending"]}
        else:
            if len(folders) > 1 and (others := [name for name in _contents(out) if not re.fullmatch(r"\dbit", name)]):
                raise OrcaError(f"{out} already holds {some(others)}. Give a new or empty folder")
            self.folders = {build: folder for build, folder in folders.items() if not self._is_built(build, folder)}
        self._check_space()
        if not (journal.done and self._shards_are_in_place()):
            journal.begin(identity | {"pending": [build.bits for build in self.folders]})
            for build, folder in self.folders.items():
                folder.mkdir(exist_ok=True)
                (folder / CONFIG).unlink(missing_ok=True)
                for shard in build.shards:
                    shard.create(folder)

    def finished(self, unit: str, checksums: Checksums) -> None:
        self._finished[unit] = checksums
        if time.monotonic() - self._committed > COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        """Data reaches the disk before the journal says so."""
        batch, self._finished = self._finished, {}
        for build, folder in self.folders.items():
            names = {name for checksums in batch.values() for name in checksums.get(str(build.bits), ())}
            for file in {build.tensors[name].file for name in names}:
                flush(folder / file)
        if batch:
            self.journal.record(batch)
        self._committed = time.monotonic()

    def finish(self) -> None:
        if self.plan.layout.source.modified() != self._modified:
            raise OrcaError(f"the source changed during the conversion. Delete {self.out} and start again")
        for build, folder in self.folders.items():
            if not (folder / CONFIG).exists():
                crcs = self.journal.checksums[str(build.bits)]
                finish_build(self.plan, build, folder, self._descriptions[build], crcs)
        self.journal.finish()

    def _refuse_other_job(self, begun: dict[str, Any]) -> None:
        if [job["bits"] for job in begun["builds"]] != [build.bits for build in self._descriptions]:
            changed = ["set of widths"]
        else:
            changed = _differences(begun["builds"][0], next(iter(self._descriptions.values())))
        if changed or begun["shards"] != self._shards:
            raise OrcaError(
                f"{self.out} holds an unfinished job with a different {some(changed or ['source'])}. {_ELSEWHERE}"
            )

    def _is_built(self, build: Build, folder: Path) -> bool:
        if not folder.exists() or not (contents := _contents(folder)):
            return False
        manifest = read_manifest(folder) if CONFIG in contents else None
        if manifest is None:
            raise OrcaError(f"{folder} is not empty: it holds {some(contents)}. Give a new or empty folder")
        changed = _differences(manifest, self._descriptions[build])
        copied = all(
            (folder / name).is_file() and (folder / name).read_bytes() == data
            for name, data in self.plan.side_files.items()
        )
        if changed or self._modified > (folder / CONFIG).stat().st_mtime_ns or not copied:
            raise OrcaError(f"{folder} holds a build with a different {some(changed or ['source'])}. {_ELSEWHERE}")
        if problems := damaged_files(folder, manifest):
            raise OrcaError(f"{folder} holds this build, but {problems[0]}. {_ELSEWHERE}")
        return True

    def _shard_paths(self) -> list[tuple[Path, int]]:
        return [(folder / shard.file, shard.size) for build, folder in self.folders.items() for shard in build.shards]

    def _shards_are_in_place(self) -> bool:
        return all(path.exists() and path.stat().st_size == size for path, size in self._shard_paths())

    def _check_space(self) -> None:
        needed = sum(
            max(0, size - (path.stat().st_blocks * 512 if path.exists() else 0)) for path, size in self._shard_paths()
        )
        needed += len(self.folders) * sum(map(len, self.plan.side_files.values()))
        free = shutil.disk_usage(self.out).free
        if needed > free:
            raise OrcaError(f"not enough disk space at {self.out}: {needed:,} bytes are needed and {free:,} are free")


def build_folders(plan: Plan, out: Path) -> dict[Build, Path]:
    return {build: out / f"{build.bits}bit" if len(plan.builds) > 1 else out for build in plan.builds}


def prepare_folder(out: Path, source_folder: Path | None) -> None:
    if source_folder and out.resolve().is_relative_to(source_folder):
        raise OrcaError(f"{out} is inside the source, which is never written to")
    if out.exists() and not out.is_dir():
        raise OrcaError(f"{out} is a file, not a folder")
    out.mkdir(parents=True, exist_ok=True)


@contextmanager
def open_job(plan: Plan, out: Path, rounding: str, calibration: dict[str, Any] | None) -> Iterator[Job]:
    """Claims OUT, and finishes the builds if the body returns. Otherwise what was done is kept for a rerun."""
    descriptions = {build: describe_job(build, rounding, calibration) for build in plan.builds}
    prepare_folder(out, plan.layout.source.store.folder)
    with closing(Journal(out)) as journal:
        job = Job(plan, out.resolve(), journal, descriptions)
        try:
            yield job
        finally:
            job.commit()
        job.finish()


def _contents(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))


def _differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [
        {"orcasaq": "OrcaSAQ version", "bits": "width"}.get(key, key)
        for key in wanted
        if stored.get(key) != wanted[key]
    ]

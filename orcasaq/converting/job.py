"""One conversion's hold on its output folder, from the first check to config.json."""

import time
from operator import attrgetter
from pathlib import Path
from typing import Any

from ..artifact.manifest import CalibrationText
from ..documents import digest
from ..errors import OrcaError, some
from ..formats.checksums import Checksums
from ..planning.plan import Build, Plan
from ..verifying.identity import SourceIdentity, record_source
from ..verifying.survey import Survey
from . import destination
from .finish import finish_build, settings_of
from .journal import Journal, Receipt
from .writer import flush

COMMIT_SECONDS = 0.1  # Flushing often also keeps few pages dirty, which measured faster.


class Job:
    """Decides which builds are left to write, collects receipts, and finishes the builds that they cover.

    Making one changes nothing in the folder. `begin` does.
    """

    def __init__(
        self, plan: Plan, out: Path, journal: Journal, calibration: CalibrationText | None, progress: bool
    ) -> None:
        self.plan = plan
        self.out = out
        self.journal = journal
        self.survey = Survey()
        self._source = plan.layout.source
        self._file_stamps = self._source.file_stamps()
        self._settings = {build: settings_of(build, calibration) for build in plan.builds}
        self.folders = self._folders_to_write(progress)
        self._written = {build.name: Checksums() for build in self.folders}
        self._uncommitted: list[Receipt] = []
        self._last_commit = time.monotonic()
        destination.refuse_full_disk(plan, self.folders, out)

    @property
    def source_was_renamed(self) -> bool:
        return self._earlier("source_name") != self._source.store.name

    @property
    def source_is_unchanged(self) -> bool:
        """Whether that is known without reading it: every run has streamed it from one commit."""
        revision = self._source.streamed_revision
        return revision is not None and self._earlier("streamed_revision") == revision

    def begin(self) -> None:
        is_first_run = self.journal.job is None
        description = self._description()
        description["writing"] = [build.name for build in self.folders]
        description["source_name"] = self._source.store.name
        if is_first_run or self.source_is_unchanged:
            description["streamed_revision"] = self._source.streamed_revision
        self.journal.begin(description)
        for build, folder in self.folders.items():
            folder.mkdir(exist_ok=True)
            for shard in build.shards:
                shard.create(folder)

    def count(self, receipt: Receipt) -> None:
        """Work that is on disk and in the journal already."""
        self.survey.update(receipt.survey)
        for name, written in self._written.items():
            written.update(receipt.written[name])

    def add(self, receipt: Receipt) -> None:
        """Work that was just done. Its receipt names every build of this run, even one that it wrote nothing of."""
        for name in self._written:
            receipt.written.setdefault(name, Checksums())
        self.count(receipt)
        self._uncommitted.append(receipt)
        if time.monotonic() - self._last_commit > COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        """Data reaches the disk before the journal says so."""
        receipts = self._uncommitted
        self._uncommitted = []
        shards = set()
        for build, folder in self.folders.items():
            for receipt in receipts:
                for name in receipt.written[build.name].shares:
                    shards.add((folder, build.tensors[name].file))
        for folder, file in shards:
            flush(folder / file)
        if receipts:
            self.journal.record(receipts)
        self._last_commit = time.monotonic()

    def finish(self, source_checksum: str) -> None:
        source = record_source(self._source, source_checksum)
        if self._source.file_stamps() != self._file_stamps:
            raise OrcaError("the source's files changed during the conversion. Run the same command again")
        for build in self.folders:
            written = self._written[build.name]
            if unwritten := [name for name, tensor in build.tensors.items() if not written.covers(tensor)]:
                raise RuntimeError(f"the {build.name} build is unfinished: {some(unwritten)} was not written whole")
        for build, folder in self.folders.items():
            finish_build(self.plan, build, folder, self._settings[build], source, self._written[build.name])
        self.journal.finish()

    def _earlier(self, key: str) -> Any:
        return (self.journal.job or {}).get(key)

    def _description(self) -> dict[str, Any]:
        """What a later run must agree with. The source's weights are compared chunk by chunk."""
        return {
            "builds": [settings.model_dump() for settings in self._settings.values()],
            "source": digest([self._source.config, self._source.outline]),
            "layout": digest(
                [list(build.tensors.values()) for build in sorted(self.plan.builds, key=attrgetter("bits"))]
            ),
        }

    def _folders_to_write(self, progress: bool) -> dict[Build, Path]:
        if self.journal.job:
            self._refuse_other_job(self.journal.job)
        else:
            destination.refuse_other_contents(self.plan, self.out)
        identity = SourceIdentity(self.plan.layout, progress)
        all_folders = destination.build_folders(self.plan, self.out)
        to_write = {}
        for build in self.plan.builds:
            folder = all_folders[build.name]
            if destination.is_finished(folder):
                destination.refuse_other_build(folder, self.plan, self._settings[build], identity)
                continue
            if build.name not in (self._earlier("writing") or ()):
                destination.refuse_unless_empty(folder)
            to_write[build] = folder
        return to_write

    def _refuse_other_job(self, begun: dict[str, Any]) -> None:
        wanted = self._description()
        begun_by_width = {settings["bits"]: settings for settings in begun["builds"]}
        if set(begun_by_width) != {build.bits for build in self.plan.builds}:
            self.refuse_as_other("set of widths")
        for settings in wanted["builds"]:
            if changed := destination.differences(begun_by_width[settings["bits"]], settings):
                self.refuse_as_other(some(changed))
        if begun.get("source") != wanted["source"]:
            self.refuse_as_other("source")
        if begun.get("layout") != wanted["layout"]:
            self.refuse_as_other("layout, as another version of the runtime may give")

    def refuse_as_other(self, difference: str) -> None:
        raise OrcaError(f"{self.out} holds an unfinished job with a different {difference}. {destination.START_AGAIN}")

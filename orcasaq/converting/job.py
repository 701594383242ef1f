"""One conversion's hold on its output folder, from the first check to config.json."""

import shutil
from operator import attrgetter
from pathlib import Path
from typing import Any

from ..artifact.manifest import CalibrationText, Coverage
from ..artifact.naming import CONFIG
from ..disk import preallocate
from ..documents import digest
from ..errors import OrcaError, some
from ..formats.checksums import Checksums
from ..planning.plan import Build, Plan
from ..verifying.identity import SourceIdentity, record_source
from ..verifying.survey import Survey
from .committing import Committer
from .destination import START_AGAIN, Destination, differences
from .finish import finish_build, settings_of
from .journal import Journal, Receipt


class Job:
    """Decides which builds are left to write, collects receipts, and finishes the builds that they cover.

    Making one changes nothing in the folder. `make_room` and `begin` do.
    """

    def __init__(
        self,
        plan: Plan,
        out: Path,
        journal: Journal,
        calibration: CalibrationText | None,
        *,
        force: bool,
        progress: bool,
    ) -> None:
        self.plan = plan
        self.out = out
        self.journal = journal
        self.survey = Survey()
        self._source = plan.layout.source
        self._file_stamps = self._source.file_stamps()
        self._settings = {build: settings_of(build, calibration) for build in plan.builds}
        self.force = force
        self._destination = Destination(plan, out, force, SourceIdentity(plan.layout, progress))
        self._is_other_job = self._take_over_earlier_job()
        self.all_folders = self._destination.build_folders()
        self.folders = self._folders_to_write()
        self._written = {build.name: Checksums() for build in self.folders}
        self._coverage: dict[int, Coverage] = {}
        self.committer = Committer(journal, self.folders)
        self._destination.refuse_full_disk(self.folders)

    @property
    def source_was_renamed(self) -> bool:
        return self._earlier("source_name") != self._source.store.name

    @property
    def source_is_unchanged(self) -> bool:
        """Whether that is known without reading it: every run has streamed it from one commit."""
        revision = self._source.streamed_revision
        return revision is not None and self._earlier("streamed_revision") == revision

    def make_room(self) -> None:
        """Take away what `--force` replaces."""
        self._destination.take_away_replaced(self.folders)
        if self._is_other_job:
            self.journal.forget()

    def replaced_builds(self) -> list[Path]:
        """Those that are set aside, whole, until this job has finished."""
        return [folder for folder in self._destination.set_aside() if (folder / CONFIG).exists()]

    def clear_up(self) -> None:
        """Once every build is finished."""
        for folder in self._destination.set_aside():
            shutil.rmtree(folder)
        self.journal.finish()

    def begin(self) -> None:
        is_first_run = self.journal.job is None
        description = self._description()
        description["writing"] = [str(folder.relative_to(self.out)) for folder in self.folders.values()]
        description["source_name"] = self._source.store.name
        if is_first_run or self.source_is_unchanged:
            description["streamed_revision"] = self._source.streamed_revision
        self.journal.begin(description)
        for build, folder in self.folders.items():
            folder.mkdir(exist_ok=True)
            for shard in build.shards:
                preallocate(folder / shard.file, shard.size)
                shard.create(folder)

    def count(self, receipt: Receipt) -> None:
        """Work that is on disk and in the journal already."""
        self.survey.update(receipt.survey)
        if receipt.coverage:
            self._coverage[receipt.coverage.layer] = receipt.coverage
        for name, written in self._written.items():
            written.update(receipt.written[name])

    def add(self, receipt: Receipt, awaited: str = "") -> None:
        """Work that was just done. Its receipt names every build of this run, even one that it wrote nothing of."""
        for name in self._written:
            receipt.written.setdefault(name, Checksums())
        self.count(receipt)
        self.committer.add(receipt, awaited)

    def finish(self, source_checksum: str) -> None:
        source = record_source(self._source, source_checksum)
        if self._source.file_stamps() != self._file_stamps:
            raise OrcaError("the source's files changed during the conversion. Run the same command again")
        for build in self.folders:
            written = self._written[build.name]
            if unwritten := [name for name, tensor in build.tensors.items() if not written.covers(tensor)]:
                raise RuntimeError(f"the {build.name} build is unfinished: {some(unwritten)} was not written whole")
        for build, folder in self.folders.items():
            written = self._written[build.name]
            finish_build(self.plan, build, folder, self._settings[build], source, written, self._coverage)

    def _earlier(self, key: str) -> Any:
        return (self.journal.job or {}).get(key)

    def _description(self) -> dict[str, Any]:
        """What a later run must agree with. The source's weights are compared chunk by chunk."""
        return {
            "builds": {build.name: settings.model_dump() for build, settings in self._settings.items()},
            "source": digest([self._source.config, self._source.outline]),
            "layout": digest(
                [list(build.tensors.values()) for build in sorted(self.plan.builds, key=attrgetter("name"))]
            ),
        }

    def _take_over_earlier_job(self) -> bool:
        """Whether the folder holds another job, which is to be replaced."""
        begun = self.journal.job
        if begun is None:
            return False
        folders = [self.out / name for name in begun.get("writing", ())]
        difference = self._difference_from(begun)
        if difference and not self.force:
            self.refuse_as_other(difference)
        self._destination.claim_unfinished(folders, keep=difference is None)
        return difference is not None

    def _folders_to_write(self) -> dict[Build, Path]:
        self._destination.refuse_other_contents()
        to_write = {}
        for build in self.plan.builds:
            folder = self.all_folders[build.name]
            if self._destination.needs_writing(folder, self._settings[build]):
                to_write[build] = folder
        return to_write

    def _difference_from(self, begun: dict[str, Any]) -> str | None:
        wanted = self._description()
        if difference := difference_in_builds(begun, wanted["builds"]):
            return difference
        if begun.get("source") != wanted["source"]:
            return "source"
        if begun.get("layout") != wanted["layout"]:
            return "layout, as another version of the runtime may give"
        return None

    def refuse_as_other(self, difference: str) -> None:
        raise OrcaError(f"{self.out} holds an unfinished job with a different {difference}. {START_AGAIN}")


def difference_in_builds(begun: dict[str, Any], wanted: dict[str, dict[str, Any]]) -> str | None:
    """Between a journal's job and these settings, by build. Only the settings that are given count."""
    if not isinstance(begun["builds"], dict):
        return "OrcaSAQ version"
    if begun["builds"].keys() != wanted.keys():
        return "set of widths"
    for name, settings in wanted.items():
        if changed := differences(begun["builds"][name], settings):
            return some(changed)
    return None

"""`orcasaq convert`: from a plan to finished builds."""

from contextlib import closing
from functools import partial
from pathlib import Path

from ..documents import prepare_folder
from ..errors import OrcaError, some
from ..planning.plan import Plan
from ..progress import progress_bar
from ..rounding.calibration import Calibrator
from ..verifying.identity import SourceIdentity
from .calibrated import write_calibrated
from .chunks import Chunks, outputs_by_tensor
from .destination import START_AGAIN, Destination, before_a_fit
from .finish import settings_of
from .job import Job, difference_in_builds
from .journal import Journal
from .resuming import keep_earlier_chunks, ledger_receipt
from .stretches import convert_batch, in_batches
from .workers import Workers


def check_destination(priors: Plan, out: Path, calibrator: Calibrator, *, force: bool, is_resumed: bool) -> None:
    """Raises what can be known, before an audit has chosen their policies, of why these builds couldn't be written."""
    prepare_folder(out, priors.layout.source.store.folder)
    with closing(Journal(out)) as journal:
        settings = {build.name: settings_of(build, calibrator.text) for build in priors.builds}
        if journal.job and not force:
            known = {name: before_a_fit(its_settings) for name, its_settings in settings.items()}
            if not is_resumed or difference_in_builds(journal.job, known):
                raise OrcaError(f"{out} holds another unfinished job. {START_AGAIN}")
        elif not is_resumed:
            job = Job(priors, out.resolve(), journal, calibrator.text, force=force, progress=False)
            if len(job.folders) < len(priors.builds) and not force:
                raise OrcaError(f"{out} holds a build that was not fitted by an audit. {START_AGAIN}")
        elif journal.job is None:
            destination = Destination(priors, out.resolve(), force, SourceIdentity(priors.layout, progress=False))
            destination.refuse_other_contents()
            for its_settings in settings.values():
                destination.refuse_other_settings(its_settings)


def write_builds(
    plan: Plan, out: Path, workers: Workers, calibrator: Calibrator | None, *, force: bool, progress: bool
) -> dict[str, Path]:
    """Returns each build's folder, by name. If it raises, what was done is kept for the next run."""
    prepare_folder(out, plan.layout.source.store.folder)
    with closing(Journal(out)) as journal:
        job = Job(plan, out.resolve(), journal, calibrator.text if calibrator else None, force=force, progress=progress)
        folders = {name: out / folder.relative_to(job.out) for name, folder in job.all_folders.items()}
        job.make_room()
        try:
            if job.folders:
                _write(job, workers, calibrator, progress)
        except OrcaError as error:
            if kept := job.replaced_builds():
                raise OrcaError(f"{error}. The build that this was to replace is kept in {some(kept)}") from error
            raise
        job.clear_up()
    return folders


def _write(job: Job, workers: Workers, calibrator: Calibrator | None, progress: bool) -> None:
    layout = job.plan.layout
    outputs = outputs_by_tensor(job.folders)
    chunks = Chunks(layout, outputs)
    kept = keep_earlier_chunks(job, chunks, workers, progress)
    job.begin()
    try:
        _convert_chunks(job, chunks, kept, workers, progress)
    finally:
        job.committer.commit()
    source_checksum = job.survey.conclude(layout)
    if calibrator:
        write_calibrated(job, calibrator, outputs, source_checksum, progress)
    job.finish(source_checksum)


def _convert_chunks(job: Job, chunks: Chunks, kept: dict[str, int], workers: Workers, progress: bool) -> None:
    source = job.plan.layout.source
    remaining = (chunk for chunk in chunks if not kept or chunk.key not in kept)
    batches = in_batches(source.store, remaining, on_a_cluster=workers.are_remote)
    outcomes = workers.map(partial(convert_batch, source.store, workers.are_remote), batches)
    # Closing the outcomes stops the workers, which must happen before the folder is unlocked.
    with closing(outcomes), progress_bar("Converting", source.nbytes, progress, initial=sum(kept.values())) as bar:
        for outcome in outcomes:
            source.store.ledgers.take_in(outcome.ledgers)
            if outcome.passed:
                job.add(ledger_receipt(source.store, outcome.passed))
                job.committer.note_passed(outcome.passed)
            for receipt in outcome.receipts:
                job.add(receipt, outcome.awaited)
                bar.update(receipt.source_bytes)
            job.committer.commit_if_due()
    job.committer.note_passed(source.shards[-1])  # Those that weren't streamed had passed in an earlier run.

"""Reading the records of a build that was published earlier."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ..artifact.evaluation import EVALUATION, read_evaluation
from ..artifact.manifest import MANIFEST, Manifest, read_manifest
from ..artifact.naming import AUDIT_PAGE
from ..errors import OrcaError
from ..source.store import Store, read_whole
from .chance import reason_to_withhold
from .widths import Width


def fetch_manifest(store: Store, prefix: str) -> Manifest:
    """For a prefix that is known to have one."""
    with _downloaded(store, prefix, MANIFEST) as folder:
        manifest = read_manifest(folder)
    assert manifest is not None
    return manifest


def fetch_kept_width(store: Store, prefix: str, manifest: Manifest) -> Width:
    """A width that stays in the repo. Its weights aren't here, so no runtime can be asked about it."""
    with _downloaded(store, prefix, MANIFEST, EVALUATION) as folder:
        evaluation = read_evaluation(folder)
    subject = f"the {manifest.label} build that stays in {store.name}"
    notes = []
    if evaluation and (reason := reason_to_withhold(evaluation, store, prefix)):
        evaluation = None
        notes.append(f"The evaluation of {subject} is left off the card: {reason}.")
    if manifest.runtime is None:
        notes.append(
            f"The card gives no command to run {subject}: its manifest names no runtime that was seen to load it. "
            "Publish it with the others to have it checked."
        )
    has_audit = prefix + AUDIT_PAGE in store.files
    return Width(manifest, evaluation, manifest.runtime, tuple(manifest.checked), has_audit, tuple(notes))


@contextmanager
def _downloaded(store: Store, prefix: str, *names: str) -> Iterator[Path]:
    """A scratch folder with those of the files that the repo has. Errors in reading them name the repo instead."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, prefix)
        folder.mkdir(exist_ok=True)
        for name in names:
            if prefix + name in store.files:
                (folder / name).write_bytes(read_whole(store, prefix + name))
        try:
            yield folder
        except OrcaError as error:
            problem = str(error).replace(scratch, store.name)
            raise OrcaError(f"{problem}. Give another --repo") from None

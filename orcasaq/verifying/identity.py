"""Whether a source is the one that a build, an audit or a reference was made from."""

from functools import cached_property

from ..artifact.manifest import SourceRecord
from ..artifact.reader import BuildReader
from ..documents import digest
from ..planning.layout import Layout
from ..source.checkpoint import Checkpoint
from .comparison import Comparison, compare_with_source
from .survey import Surveyor


def record_source(source: Checkpoint, checksum: str | None) -> SourceRecord:
    return SourceRecord(
        name=source.store.name,
        revision=source.store.revision,
        fingerprint=source.fingerprint,
        config=digest(source.config),
        checksum=checksum,
    )


class SourceIdentity:
    """Identity rests on content. The source is read whole at most once, and only if nothing cheaper decides."""

    def __init__(self, layout: Layout, progress: bool) -> None:
        self._layout = layout
        self._source = layout.source
        self._progress = progress

    @cached_property
    def checksum(self) -> str:
        """Raises if the source is damaged."""
        return self._surveyor.finish(self._progress)

    @property
    def surveyor(self) -> Surveyor | None:
        """For a run to show what it reads to, which is then not read again. None if no checksum will be needed."""
        return None if self._source.streamed_revision or "checksum" in vars(self) else self._surveyor

    @cached_property
    def _surveyor(self) -> Surveyor:
        return Surveyor(self._layout)

    def record(self) -> SourceRecord:
        """For `has_weights_of` to know it again. A streamed source is known by its commit, and isn't read."""
        return record_source(self._source, None if self._source.streamed_revision else self.checksum)

    def refuse_damage(self) -> None:
        """It shows while the checksum is made."""
        self.record()

    def has_weights_of(self, record: SourceRecord) -> bool:
        if record.fingerprint != self._source.fingerprint:
            return False
        if self._is_streamed_as(record):
            return True
        if record.checksum is None:  # It was streamed then, and that commit may have been downloaded since.
            return record.revision is not None and record.revision == self._source.store.revision
        return record.checksum == self.checksum

    def is_source_of(self, build: BuildReader) -> bool:
        """True for another tool's build, which doesn't say where it came from."""
        if build.manifest is None:
            return True
        record = build.manifest.source
        if record.checksum or record.fingerprint != self._source.fingerprint or self._is_streamed_as(record):
            return self.has_weights_of(record)
        # A manifest of format 1 has no checksum, so the build's own tensors must tell. Both may hold the same damage.
        self.refuse_damage()
        comparison = Comparison(build, self._layout)
        compare_with_source([comparison])
        return not comparison.problems

    def _is_streamed_as(self, record: SourceRecord) -> bool:
        revision = self._source.streamed_revision
        return revision is not None and revision == record.revision

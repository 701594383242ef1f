"""What a card says of one build, whether that is on this machine or in the repo already."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..artifact.evaluation import Evaluation
from ..artifact.manifest import Manifest, RuntimeRecord


@dataclass(frozen=True, eq=False)
class Width:
    """A finished build, with only those claims about it that a card may make."""

    manifest: Manifest
    evaluation: Evaluation | None  # None if it wasn't measured, or if its figures mean nothing.
    runtime: str | None  # The one that was seen to load it, if one was.
    checked: tuple[RuntimeRecord, ...]
    has_audit: bool  # Whether the report that its widths come from is published with it.
    notes: tuple[str, ...]  # Why a claim is left out. They may hold local paths, so they stay off the card.

    @property
    def label(self) -> str:
        return self.manifest.label

    @property
    def is_suspect(self) -> bool:
        """Likely to be poor, with no figures to say otherwise."""
        return self.evaluation is None and self.manifest.summary.likely_poor

    @property
    def hub_source(self) -> str | None:
        """The source's Hub id, unless it was a local folder."""
        name = self.manifest.source.name
        return name if "/" in name else None


def widest_first(widths: Iterable[Width]) -> list[Width]:
    return sorted(widths, key=lambda width: (width.manifest.summary.tensor_bytes, width.manifest.bits), reverse=True)


def labels_of(widths: Iterable[Width]) -> str:
    return ", ".join(width.label for width in widths)

"""measurements.json: an audit's measurements so far, which survive a kill."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from orcasaq.artifact.manifest import SourceRecord
from orcasaq.documents import Record, digest, parse_json, validate, write_atomically
from orcasaq.errors import OrcaError, some
from orcasaq.verifying.identity import SourceIdentity

from ..bootstrap import Estimate, estimate_mean
from ..running.measure import Measurement, measure, wave_size
from ..running.runner import Runner
from ..running.variants import Candidate
from ..texts import Batch

LEDGER = "measurements.json"
WAVE = 24  # At most this many are lost to a kill. Each wave reruns the source once.

Name = TypeVar("Name")


class Score(NamedTuple):
    """How far one candidate is from the source."""

    kl: Estimate
    divergence: float


class _SavedScore(Record):
    """As much of a measurement as a score needs."""

    windows: list[tuple[float, int]]  # Each one's mean KL and its tokens.
    divergence: float

    @classmethod
    def of(cls, measurement: Measurement) -> "_SavedScore":
        windows = [(float(kl.mean(dtype=np.float64)), len(kl)) for kl in measurement.kl]
        return cls(windows=windows, divergence=measurement.divergence)

    def score(self) -> Score:
        windows = [np.full(tokens, mean_kl) for mean_kl, tokens in self.windows]
        return Score(estimate_mean(windows), self.divergence)


class _Contents(Record):
    source: SourceRecord
    settings: dict[str, Any]
    source_perplexity: float | None = None
    measured: dict[str, dict[str, _SavedScore]] = {}  # By stage, and then by `_content_key`.


class Ledger:
    """Measures what it is asked for, unless its folder has that already from the same source and settings."""

    def __init__(
        self, folder: Path, settings: dict[str, Any], identity: SourceIdentity, runner: Runner, progress: bool
    ) -> None:
        self._path = folder / LEDGER
        self._runner = runner
        self._progress = progress
        if self._path.exists():
            self._contents = _read(self._path)
            self._refuse_another_audit(settings, identity)
            return
        if others := [path.name for path in folder.glob("[!.]*")]:
            raise OrcaError(f"{folder} is not empty: it holds {some(others)}. Give another folder")
        self._contents = _Contents(source=identity.record(), settings=settings)
        self._save()

    def source_perplexity(self, batches: Sequence[Batch]) -> float:
        perplexity = self._contents.source_perplexity
        if perplexity is None:
            (source,) = self._measure([{}], batches, "The source")
            perplexity = source.perplexity
            self._contents = self._contents.model_copy(update={"source_perplexity": perplexity})
            self._save()
        return perplexity

    def scores(self, stage: str, candidates: Mapping[Name, Candidate], batches: Sequence[Batch]) -> dict[Name, Score]:
        """A stage must be given the same batches every time."""
        saved = self._contents.measured.setdefault(stage, {})
        keys = {name: _content_key(candidate) for name, candidate in candidates.items()}
        candidate_of = {keys[name]: candidate for name, candidate in candidates.items()}
        missing = [key for key in candidate_of if key not in saved]
        size = min(WAVE, wave_size(self._runner, batches))
        for start in range(0, len(missing), size):
            wave = missing[start : start + size]
            label = f"{stage} {start + 1}-{start + len(wave)} of {len(missing)}"
            measurements = self._measure([candidate_of[key] for key in wave], batches, label)
            for key, measurement in zip(wave, measurements):
                saved[key] = _SavedScore.of(measurement)
            self._save()
        return {name: saved[key].score() for name, key in keys.items()}

    def _measure(self, candidates: list[Candidate], batches: Sequence[Batch], label: str) -> list[Measurement]:
        return measure(self._runner, candidates, batches, label=label if self._progress else None)

    def _refuse_another_audit(self, settings: dict[str, Any], identity: SourceIdentity) -> None:
        folder = self._path.parent
        for name, value in settings.items():
            if self._contents.settings.get(name) != value:
                raise OrcaError(f"{folder} holds an audit with a different {name}. Give another folder")
        audited = self._contents.source
        has_same_config = audited.config == digest(self._runner.layout.source.config)
        if not has_same_config or not identity.has_weights_of(audited):
            other = "other weights" if has_same_config else "another config.json"
            raise OrcaError(
                f"{folder} holds an audit of a different source: {audited.name} had {other}. Give another folder"
            )

    def _save(self) -> None:
        write_atomically(self._path, json.dumps(self._contents.model_dump()).encode())


def _read(path: Path) -> _Contents:
    document = parse_json(path.read_bytes(), path)
    if "source" not in document:
        raise OrcaError(f"{path} is from an earlier OrcaSAQ, and its source is unknown. Give another folder")
    return validate(document, _Contents, str(path))


def _content_key(candidate: Candidate) -> str:
    """By content, so that a saved result can only ever stand for the same weights."""
    variants = sorted((site.name, repr(variant)) for site, variant in candidate.items())
    return hashlib.sha256(repr(variants).encode()).hexdigest()[:16]

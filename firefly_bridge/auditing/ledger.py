"""measurements.json: an audit's measurements so far, which survive a kill."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orcasaq.artifact.manifest import SourceRecord
from orcasaq.documents import Record, digest, parse_json, validate, write_atomically
from orcasaq.errors import OrcaError, some
from orcasaq.verifying.identity import SourceIdentity, record_source

from ..bootstrap import Estimate, estimate_mean
from ..running.bookmark import Bookmark
from ..running.branches import Trial
from ..running.measure import Measurement, measure_trials
from ..running.runner import Runner
from ..running.variants import Candidate
from ..texts import Batch

LEDGER = "measurements.json"
BOOKMARK = ".states"


class OtherAudit(OrcaError):
    """The folder holds measurements of another source or with other settings, or unreadable ones."""


class Score(NamedTuple):
    """How far one candidate is from the source."""

    kl: Estimate
    divergence: float
    perplexity: float
    window_kls: tuple[float, ...] = ()


class Stage(NamedTuple):
    """Candidates by name, and their text. A stage of one name must be given the same batches every time."""

    name: str
    candidates: Mapping[Any, Candidate]
    batches: Sequence[Batch]


class _SavedScore(Record):
    """As much of a measurement as a score needs."""

    windows: list[tuple[float, int]]  # Each one's mean KL and its tokens.
    divergence: float
    perplexity: float

    @classmethod
    def of(cls, measurement: Measurement) -> _SavedScore:
        windows = [(float(kl.mean(dtype=np.float64)), len(kl)) for kl in measurement.kl]
        return cls(windows=windows, divergence=measurement.divergence, perplexity=measurement.perplexity)

    def score(self) -> Score:
        windows = [np.full(tokens, mean_kl) for mean_kl, tokens in self.windows]
        window_kls = tuple(mean_kl for mean_kl, _ in self.windows)
        return Score(estimate_mean(windows), self.divergence, self.perplexity, window_kls)


class _Contents(Record):
    source: SourceRecord  # It gains its checksum with the first measurements.
    settings: dict[str, Any]
    measured: dict[str, dict[str, _SavedScore]] = {}  # By stage, and then by `_content_key`.


class Ledger:
    """Measures what it is asked for, unless its folder has that already from the same source and settings."""

    def __init__(self, folder: Path, settings: dict[str, Any], runner: Runner, progress: bool) -> None:
        self._path = folder / LEDGER
        self._runner = runner
        self._progress = progress
        self._identity = SourceIdentity(runner.layout, progress)
        if self._path.exists():
            self._contents = _read(self._path)
            self._refuse_another_audit(settings)
            return
        if others := [path.name for path in folder.glob("[!.]*")]:
            raise OrcaError(f"{folder} is not empty: it holds {some(others)}. Give another folder")
        self._contents = _Contents(source=record_source(runner.layout.source, None), settings=settings)
        self._save()

    def scores(self, label: str, *stages: Stage) -> list[dict[Any, Score]]:
        """For each stage, by candidate. All that is missing is measured in one read of the source."""
        keys = [{name: _content_key(each) for name, each in stage.candidates.items()} for stage in stages]
        missing: dict[str, dict[str, Candidate]] = {}
        for stage, its_keys in zip(stages, keys):
            saved = self._contents.measured.get(stage.name, {})
            missing[stage.name] = {key: stage.candidates[name] for name, key in its_keys.items() if key not in saved}
        if unfinished := [stage._replace(candidates=missing[stage.name]) for stage in stages if missing[stage.name]]:
            self._measure(label, unfinished)
        results = []
        for stage, its_keys in zip(stages, keys):
            results.append({name: self._contents.measured[stage.name][key].score() for name, key in its_keys.items()})
        return results

    def _measure(self, label: str, stages: list[Stage]) -> None:
        """Their candidates are by content key."""
        source = self._runner.layout.source
        # No checksum is known before the first sweep ends, so saved states hold only for the very same files.
        sweep = [[list(stage.candidates) for stage in stages], source.file_stamps(), source.store.revision]
        bookmark = Bookmark(self._path.with_name(BOOKMARK), digest([sweep, self._contents.settings]))
        trials = [Trial(list(stage.candidates.values()), stage.batches) for stage in stages]
        self._runner.loader.surveyor = self._identity.surveyor
        results = measure_trials(self._runner, trials, label=label if self._progress else None, bookmark=bookmark)
        self._contents = self._contents.model_copy(update={"source": self._identity.record()})
        for stage, measurements in zip(stages, results):
            saved = self._contents.measured.setdefault(stage.name, {})
            saved.update(zip(stage.candidates, map(_SavedScore.of, measurements)))
        self._save()
        bookmark.discard()

    def _refuse_another_audit(self, settings: dict[str, Any]) -> None:
        folder = self._path.parent
        for name, value in settings.items():
            if self._contents.settings.get(name) != value:
                raise OtherAudit(f"{folder} holds an audit with a different {name}. Give another folder")
        audited = self._contents.source
        source = self._runner.layout.source
        has_same_config = audited.config == digest(source.config)
        if self._contents.measured:
            is_same = has_same_config and self._identity.has_weights_of(audited)
        else:
            is_same = has_same_config and audited.fingerprint == source.fingerprint
        if not is_same:
            other = "other weights" if has_same_config else "another config.json"
            raise OtherAudit(
                f"{folder} holds an audit of a different source: {audited.name} had {other}. Give another folder"
            )

    def _save(self) -> None:
        write_atomically(self._path, json.dumps(self._contents.model_dump()).encode())


def _read(path: Path) -> _Contents:
    try:
        document = parse_json(path.read_bytes(), path)
        if "source" not in document:
            raise OrcaError(f"{path} is from an earlier OrcaSAQ, and its source is unknown")
        return validate(document, _Contents, str(path))
    except OrcaError as error:
        raise OtherAudit(f"{error}. Give another folder") from None


def _content_key(candidate: Candidate) -> str:
    """By content, so that a saved result can only ever stand for the same weights."""
    variants = sorted((site.name, repr(variant)) for site, variant in candidate.items())
    return hashlib.sha256(repr(variants).encode()).hexdigest()[:16]

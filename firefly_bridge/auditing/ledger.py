"""Measurements that survive a kill."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orcasaq.documents import parse_json, write_atomically
from orcasaq.errors import OrcaError, some

from ..running.measure import mean, measure, resampled_means, wave_size
from ..running.runner import Runner
from ..running.variants import Candidate
from ..texts import Batch

LEDGER = "measurements.json"
WAVE = 24  # At most this many are lost to a kill. Each wave reruns the source once.


class Score(NamedTuple):
    kl: float
    resampled: np.ndarray
    windows: int
    divergence: float


class Ledger:
    def __init__(self, folder: Path, settings: dict[str, Any], runner: Runner, progress: bool) -> None:
        self._path, self._runner, self._progress = folder / LEDGER, runner, progress
        self._state: dict[str, Any] = {"settings": settings, "measured": {}}
        if self._path.exists():
            saved = parse_json(self._path.read_bytes(), self._path)
            if changed := [key for key in settings if saved.get("settings", {}).get(key) != settings[key]]:
                raise OrcaError(f"{folder} holds an audit with a different {some(changed)}. Give another folder")
            self._state = saved
        elif others := [path.name for path in folder.glob("[!.]*")]:
            raise OrcaError(f"{folder} is not empty: it holds {some(others)}. Give another folder")
        self._save()

    def scores(self, stage: str, candidates: Mapping[str, Candidate], batches: Sequence[Batch]) -> dict[str, Score]:
        measured = self._state["measured"].setdefault(stage, {})
        keys = {name: _key(candidate) for name, candidate in candidates.items()}
        wanted = list({key: candidates[name] for name, key in keys.items() if key not in measured}.items())
        step = min(WAVE, wave_size(self._runner, batches))
        for start in range(0, len(wanted), step):
            wave = dict(wanted[start : start + step])
            label = f"{stage} {start + 1}-{start + len(wave)} of {len(wanted)}" if self._progress else None
            for key, result in zip(wave, measure(self._runner, list(wave.values()), batches, label=label)):
                means = [[mean([window]), len(window)] for window in result.kl]
                measured[key] = {"windows": means, "divergence": result.divergence}
            self._save()
        return {name: _score(measured[key]) for name, key in keys.items()}

    def _save(self) -> None:
        write_atomically(self._path, json.dumps(self._state).encode())


def _key(candidate: Candidate) -> str:
    """By content, so that a saved result can only ever stand for the same weights."""
    return hashlib.sha256(
        repr(sorted((site.name, repr(variant)) for site, variant in candidate.items())).encode()
    ).hexdigest()[:16]


def _score(saved: dict[str, Any]) -> Score:
    windows = [np.full(count, value) for value, count in saved["windows"]]
    return Score(mean(windows), resampled_means(windows), len(windows), saved["divergence"])

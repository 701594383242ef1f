"""Saving a sweep's states now and then, so that a kill costs minutes and not the whole sweep."""

import time
from pathlib import Path

import torch

from orcasaq.documents import flush_to_disk

from .branches import Branch, State

SAVE_SECONDS = 300


class Bookmark:
    """A file that holds the branches after some layer. `key` says which sweep they belong to."""

    def __init__(self, path: Path, key: str) -> None:
        self._path = path
        self._draft = path.with_name(f"{path.name}.draft")
        self._key = key
        self._last_saved = time.monotonic()

    def load(self) -> tuple[int, list[Branch]] | None:
        """The next layer to run, and the branches before it."""
        if not self._path.exists():
            return None
        key, layer, saved = torch.load(self._path, map_location="cpu", mmap=True, weights_only=True)
        if key != self._key:
            return None
        branches = []
        for trial, candidates, states in saved:
            branches.append(Branch(trial, candidates, [State(*state) for state in states]))
        return layer, branches

    def save_if_due(self, next_layer: int, branches: list[Branch]) -> None:
        if time.monotonic() - self._last_saved < SAVE_SECONDS:
            return
        saved = [(branch.trial, branch.candidates, list(map(tuple, branch.states))) for branch in branches]
        with self._draft.open("wb") as file:
            torch.save((self._key, next_layer, saved), file)
            flush_to_disk(file)
        self._draft.replace(self._path)
        self._last_saved = time.monotonic()

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        self._draft.unlink(missing_ok=True)

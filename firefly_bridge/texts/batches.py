"""Padding windows into batches."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .windows import Window

BATCH_TOKENS = 2048


class Batch(NamedTuple):
    """Windows that run together. Each field is [windows, positions]."""

    ids: torch.Tensor
    attended: torch.Tensor  # False for padding.
    mask: torch.Tensor  # The positions that count, which may include padding. For calibration it may hold weights.
    scored: torch.Tensor  # The tokens that count toward perplexity.

    def inputs(self, device: torch.device, copies: int = 1) -> dict[str, Any]:
        """The model's arguments, for this many copies of the batch at once."""
        return {
            "input_ids": self.ids.repeat(copies, 1).to(device),
            "attention_mask": self.attended.long().repeat(copies, 1).to(device),
            "use_cache": False,
        }

    def part(self, window: tuple[slice, slice]) -> Batch:
        """Some positions of some windows."""
        return Batch(self.ids[window], self.attended[window], self.mask[window], self.scored[window])


def make_batches(
    windows: Iterable[Window],
    pad: int = 0,
    width: int | None = None,
    count_padding: bool = False,
    left: bool = False,
    tokens: int = BATCH_TOKENS,
) -> list[Batch]:
    """Padded with the token `pad` to `width`, in order; or else to the longest in each batch, longest first."""
    ordered = list(windows)
    if not width:
        ordered.sort(key=lambda window: len(window.ids), reverse=True)
    batches = []
    start = 0
    while start < len(ordered):
        positions = width or len(ordered[start].ids)
        rows = max(1, tokens // positions)
        batches.append(_padded(ordered[start : start + rows], positions, pad, count_padding, left))
        start += rows
    return batches


def count_tokens(batches: Sequence[Batch]) -> int:
    return sum(int(batch.mask.sum()) for batch in batches)


def _padded(windows: list[Window], positions: int, pad: int, count_padding: bool, left: bool) -> Batch:
    ids = torch.full((len(windows), positions), pad)
    attended = torch.zeros_like(ids, dtype=torch.bool)
    scored = torch.zeros_like(attended)
    for row, window in enumerate(windows):
        start = positions - len(window.ids) if left else 0
        end = start + len(window.ids)
        ids[row, start:end] = torch.tensor(window.ids)
        attended[row, start:end] = True
        scored[row, start + window.first_scored : end] = True
    return Batch(ids, attended, attended | count_padding, scored)

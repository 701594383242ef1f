"""The one measurement: candidates against the source, token by token."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from orcasaq.errors import OrcaError
from orcasaq.progress import progress_bar

from ..texts import Batch
from .runner import Runner, State, rows_of
from .skeleton import largest_layer
from .variants import Candidate

STATE_BYTES = 512 << 20  # For the hidden states of the candidates in one sweep.
LOGIT_VALUES = 1 << 24
RESAMPLES = 1000


@dataclass
class Measurement:
    """Lists hold one array for each window of text. Padding is left out."""

    kl: list[np.ndarray] = field(default_factory=list)
    agrees: list[np.ndarray] = field(default_factory=list)
    nll: list[np.ndarray] = field(default_factory=list)
    difference: float = 0.0
    magnitude: float = 0.0

    @property
    def divergence(self) -> float:
        """Firefly's: the mean absolute change in the final norm's output, over its mean absolute value."""
        return self.difference / (self.magnitude or 1.0)

    @property
    def perplexity(self) -> float:
        return float(np.exp(np.concatenate(self.nll).mean(dtype=np.float64)))


def wave_size(runner: Runner, batches: Sequence[Batch]) -> int:
    """How many candidates one sweep can carry."""
    source = runner.layout.source
    width = (source.setting("hidden_size") or 4096) * (source.setting("hc_mult") or 1) * runner.dtype.itemsize
    # Next to a large layer states are small, and each sweep reads the whole source.
    room = max(STATE_BYTES, largest_layer(runner.layout) * runner.dtype.itemsize // 4)
    return max(2, room // (width * sum(batch.ids.numel() for batch in batches)))


def measure(
    runner: Runner,
    candidates: Sequence[Candidate],
    batches: Sequence[Batch],
    logits: bool = True,
    label: str | None = None,
) -> list[Measurement]:
    """Without `logits` the head is skipped, and only the divergence is measured. `label` shows a progress bar."""
    results, step = [], wave_size(runner, batches)
    starts = range(0, len(candidates), step)
    with progress_bar(label or "", len(starts) * (len(runner.layers) + 1), bool(label), "layer") as bar:
        for start in starts:
            results += _measure_wave(runner, candidates[start : start + step], batches, logits, bar.update)
            bar.update()
    if not all(np.isfinite(result.magnitude) for result in results):
        raise OrcaError(f"the source's own activations overflow in {runner.dtype}")
    return results


def _measure_wave(
    runner: Runner, candidates: Sequence[Candidate], batches: Sequence[Batch], logits: bool, tick: Callable[[], object]
) -> list[Measurement]:
    reference, *states = runner.sweep([{}, *candidates], batches, tick)
    results = [Measurement() for _ in candidates]
    by_head = defaultdict(list)
    for trial in zip(candidates, states, results):
        by_head[tuple(map(trial[0].get, runner.outer_sites))].append(trial)
    for trials in by_head.values():
        _compare(runner, reference, trials, batches, logits)
    return results


def _compare(
    runner: Runner,
    reference: list[State],
    trials: list[tuple[Candidate, list[State], Measurement]],
    batches: Sequence[Batch],
    logits: bool,
) -> None:
    vocabulary = runner.model.get_output_embeddings().weight.shape[0]
    for index, batch in enumerate(batches):
        step = max(1, LOGIT_VALUES // (vocabulary * batch.ids.shape[1])) if logits else len(batch.ids)
        for rows in (slice(start, start + step) for start in range(0, len(batch.ids), step)):
            part = Batch(*(values[rows] for values in batch))
            wanted, wanted_logits = runner.finish({}, rows_of(reference[index], rows), part, logits)
            counted = part.mask.to(wanted.device)
            expected = wanted_logits.float().log_softmax(-1) if logits else wanted
            probabilities, best = (expected.exp(), expected.argmax(-1)) if logits else (expected, expected)
            for candidate, state, result in trials:
                found, found_logits = runner.finish(candidate, rows_of(state[index], rows), part, logits)
                result.difference += (found.float() - wanted.float())[counted].abs().sum().item()
                result.magnitude += wanted[counted].float().abs().sum().item()
                if logits:
                    predicted = found_logits.float().log_softmax(-1)
                    nll = -predicted[:, :-1].gather(-1, part.ids[:, 1:, None].to(predicted.device))[..., 0]
                    result.nll += _by_window(nll, part.scored[:, 1:])
                    result.agrees += _by_window(predicted.max(-1).indices == best, part.mask)
                    result.kl += _by_window(-predicted.sub_(expected).mul_(probabilities).sum(-1), part.mask)


def _by_window(values: torch.Tensor, mask: torch.Tensor) -> list[np.ndarray]:
    return [row[kept].numpy() for row, kept in zip(values.float().cpu(), mask)]


def resampled_means(windows: Sequence[np.ndarray]) -> np.ndarray:
    """Bootstrap means over whole windows. The draws are fixed, so results on the same text are paired."""
    sums, counts = np.array([[window.sum(dtype=np.float64), len(window)] for window in windows]).T
    draws = resamples(len(windows))
    return sums[draws].sum(1) / np.maximum(1, counts[draws].sum(1))


def resamples(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, count, (RESAMPLES, count))


def mean(windows: Sequence[np.ndarray]) -> float:
    return float(np.concatenate(windows).mean(dtype=np.float64))


def interval(resampled: np.ndarray) -> list[float]:
    """95%."""
    return [float(bound) for bound in np.percentile(resampled, [2.5, 97.5])]

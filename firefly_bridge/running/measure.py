"""The one measurement: candidates against the source, token by token."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from orcasaq.errors import OrcaError
from orcasaq.progress import progress_bar

from ..texts import Batch
from .runner import Runner, State, rows_of
from .skeleton import largest_layer
from .variants import Candidate

STATE_BYTES = 512 << 20  # For the hidden states of the candidates in one sweep.
LOGIT_VALUES = 1 << 24  # The head runs on as many windows at once as give this many logits.


@dataclass
class Measurement:
    """How one candidate differs from the source. Padding is left out."""

    # Token metrics, with one array for each window of text.
    kl: list[np.ndarray] = field(default_factory=list)
    agrees: list[np.ndarray] = field(default_factory=list)  # 1 where the likeliest token is the source's.
    nll: list[np.ndarray] = field(default_factory=list)
    # Drift of the final norm's output, as sums of absolute values.
    difference: float = 0.0
    magnitude: float = 0.0

    @property
    def divergence(self) -> float:
        """Firefly's: the mean absolute change in the final norm's output, over its mean absolute value."""
        return self.difference / (self.magnitude or 1.0)

    @property
    def perplexity(self) -> float:
        return float(np.exp(np.concatenate(self.nll).mean(dtype=np.float64)))


class _Trial(NamedTuple):
    """A candidate that has been through the layers, and its measurement so far."""

    candidate: Candidate
    states: list[State]  # One for each batch.
    measurement: Measurement


class _Prediction(NamedTuple):
    """The source's next tokens, worked out once for all candidates."""

    log_probabilities: torch.Tensor  # [windows, positions, vocabulary]
    probabilities: torch.Tensor
    likeliest: torch.Tensor  # [windows, positions]

    @classmethod
    def of(cls, logits: torch.Tensor) -> "_Prediction":
        log_probabilities = logits.float().log_softmax(-1)
        return cls(log_probabilities, log_probabilities.exp(), log_probabilities.argmax(-1))


def measure(
    runner: Runner,
    candidates: Sequence[Candidate],
    batches: Sequence[Batch],
    logits: bool = True,
    label: str | None = None,
) -> list[Measurement]:
    """Without `logits` the head is skipped, and only the divergence is measured. `label` shows a progress bar."""
    size = wave_size(runner, batches)
    waves = [candidates[start : start + size] for start in range(0, len(candidates), size)]
    steps = len(waves) * (len(runner.layers) + 1)  # The head counts as a layer.
    measurements = []
    with progress_bar(label or "", steps, bool(label), "layer") as bar:
        for wave in waves:
            measurements += _measure_wave(runner, wave, batches, logits, bar.update)
            bar.update()
    if not all(np.isfinite(measurement.magnitude) for measurement in measurements):
        raise OrcaError(f"the source's own activations overflow in {runner.dtype}")
    return measurements


def wave_size(runner: Runner, batches: Sequence[Batch]) -> int:
    """How many candidates one sweep can carry."""
    source = runner.layout.source
    hidden_size = source.setting("hidden_size") or 4096
    residual_streams = source.setting("hc_mult") or 1
    positions = sum(batch.ids.numel() for batch in batches)
    candidate_bytes = positions * residual_streams * hidden_size * runner.dtype.itemsize
    # Next to a large layer states are small, and each sweep reads the whole source.
    layer_bytes = largest_layer(runner.layout) * runner.dtype.itemsize
    room = max(STATE_BYTES, layer_bytes // 4)
    return max(2, room // candidate_bytes)


def vocabulary_size(runner: Runner) -> int:
    return runner.model.get_output_embeddings().weight.shape[0]


def _measure_wave(
    runner: Runner, candidates: Sequence[Candidate], batches: Sequence[Batch], logits: bool, tick: Callable[[], object]
) -> list[Measurement]:
    source_states, *candidate_states = runner.sweep([{}, *candidates], batches, tick)
    trials = []
    for candidate, states in zip(candidates, candidate_states):
        trials.append(_Trial(candidate, states, Measurement()))
    for group in _sharing_a_head(runner, trials):
        for number, batch in enumerate(batches):
            for rows in _row_slices(runner, batch, logits):
                _finish_rows(runner, group, source_states, number, batch, rows, logits)
    return [trial.measurement for trial in trials]


def _sharing_a_head(runner: Runner, trials: list[_Trial]) -> list[list[_Trial]]:
    """The runner keeps only one head beside the source's, so each is used up before the next is loaded."""
    groups = defaultdict(list)
    for trial in trials:
        outer_variants = tuple(trial.candidate.get(site) for site in runner.outer_sites)
        groups[outer_variants].append(trial)
    return list(groups.values())


def _row_slices(runner: Runner, batch: Batch, logits: bool) -> Iterator[slice]:
    windows, positions = batch.ids.shape
    step = max(1, LOGIT_VALUES // (vocabulary_size(runner) * positions)) if logits else windows
    for start in range(0, windows, step):
        yield slice(start, start + step)


def _finish_rows(
    runner: Runner,
    trials: list[_Trial],
    source_states: list[State],
    batch_number: int,
    batch: Batch,
    rows: slice,
    logits: bool,
) -> None:
    """Run the final norm and the head on some of a batch's windows, and add to each trial's measurement."""
    part = batch.rows(rows)
    source_hidden, source_logits = runner.finish({}, rows_of(source_states[batch_number], rows), part, logits)
    expected = _Prediction.of(source_logits) if logits else None
    for trial in trials:
        hidden, its_logits = runner.finish(trial.candidate, rows_of(trial.states[batch_number], rows), part, logits)
        _add_drift(trial.measurement, hidden, source_hidden, part)
        if expected is not None:
            _add_token_metrics(trial.measurement, its_logits, expected, part)


def _add_drift(measurement: Measurement, hidden: torch.Tensor, source_hidden: torch.Tensor, batch: Batch) -> None:
    counted = batch.mask.to(hidden.device)
    change = hidden.float() - source_hidden.float()  # [windows, positions, hidden]
    measurement.difference += change[counted].abs().sum().item()
    measurement.magnitude += source_hidden[counted].float().abs().sum().item()


def _add_token_metrics(measurement: Measurement, logits: torch.Tensor, expected: _Prediction, batch: Batch) -> None:
    log_probabilities = logits.float().log_softmax(-1)  # [windows, positions, vocabulary]

    next_ids = batch.ids[:, 1:, None].to(logits.device)
    nll = -log_probabilities[:, :-1].gather(-1, next_ids).squeeze(-1)
    measurement.nll += _by_window(nll, batch.scored[:, 1:])

    likeliest = log_probabilities.max(-1).indices
    measurement.agrees += _by_window(likeliest == expected.likeliest, batch.mask)

    # In place, and so last: these are the largest arrays of a run.
    log_ratios = log_probabilities.sub_(expected.log_probabilities)
    kl = -log_ratios.mul_(expected.probabilities).sum(-1)
    measurement.kl += _by_window(kl, batch.mask)


def _by_window(values: torch.Tensor, mask: torch.Tensor) -> list[np.ndarray]:
    return [row[kept].numpy() for row, kept in zip(values.float().cpu(), mask)]

"""The one measurement: candidates against the source, token by token."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from orcasaq.errors import OrcaError
from orcasaq.progress import progress_bar

from ..texts import Batch
from .bookmark import Bookmark
from .branches import State, Trial
from .runner import Runner
from .variants import Candidate

_TOKEN_FIGURES = 5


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


class _Prediction(NamedTuple):
    """The source's next tokens, worked out once for all candidates."""

    log_probabilities: Tensor  # [windows, positions, vocabulary]
    probabilities: Tensor
    likeliest: Tensor  # [windows, positions]

    @classmethod
    def of(cls, logits: Tensor) -> _Prediction:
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
    (measurements,) = measure_trials(runner, [Trial(candidates, batches)], logits, label)
    return measurements


def measure_trials(
    runner: Runner,
    trials: Sequence[Trial],
    logits: bool = True,
    label: str | None = None,
    bookmark: Bookmark | None = None,
) -> list[list[Measurement]]:
    """All of them, in one read of the source."""
    with_source = [Trial([{}, *trial.candidates], trial.batches) for trial in trials]
    results = []
    steps = len(runner.places.turns) + 1  # The head counts as one.
    with progress_bar(label or "", steps, bool(label), "layer") as bar:
        states_by_trial = runner.sweep(with_source, logits, bar.update, bookmark)
        for trial, states in zip(trials, states_by_trial):
            results.append(_finish_trial(runner, trial, states, logits))
        bar.update()
    runner.release()
    if not all(np.isfinite(measurement.magnitude) for result in results for measurement in result):
        raise OrcaError(f"the source's own activations overflow in {runner.dtype}")
    return results


def vocabulary_size(runner: Runner) -> int:
    return runner.model.get_output_embeddings().weight.shape[0]


def _finish_trial(runner: Runner, trial: Trial, states: list[list[State]], logits: bool) -> list[Measurement]:
    source_states, *candidate_states = states
    measurements = [Measurement() for _ in trial.candidates]
    for positions in _by_heads(runner, trial.candidates):
        for number, batch in enumerate(trial.batches):
            finalists = [(trial.candidates[position], candidate_states[position][number]) for position in positions]
            figures = _token_figures(runner, batch, source_states[number], finalists, logits)
            for position, its_figures in zip(positions, figures):
                _add(measurements[position], its_figures, batch, logits)
    return measurements


def _by_heads(runner: Runner, candidates: Sequence[Candidate]) -> Iterator[list[int]]:
    """Their positions, in groups that need no more heads than the runner keeps decoded."""
    by_head = defaultdict(list)
    for position, candidate in enumerate(candidates):
        by_head[candidate.get(runner.places.head)].append(position)
    group = by_head.pop(None, [])
    sharing = list(by_head.values())
    for start in range(0, max(1, len(sharing)), runner.heads_at_once):
        for positions in sharing[start : start + runner.heads_at_once]:
            group += positions
        yield group
        group = []


def _token_figures(
    runner: Runner, batch: Batch, source_state: State, finalists: list[tuple[Candidate, State]], logits: bool
) -> np.ndarray:
    """[candidates, figures, windows, positions]. They stay on the device until the whole batch is done."""
    figures = torch.zeros(len(finalists), _TOKEN_FIGURES, *batch.ids.shape, device=runner.device)
    next_ids = batch.ids.roll(-1, 1).to(runner.device)
    for window in _slices(runner, batch, logits):
        part = batch.part(window)
        source_hidden, source_logits = runner.finish({}, _part_of(source_state, batch, window), part, logits)
        magnitude = source_hidden.float().abs().sum(-1)
        expected = _Prediction.of(source_logits) if logits else None
        for its_figures, (candidate, state) in zip(figures, finalists):
            hidden, its_logits = source_hidden, source_logits
            if candidate:
                hidden, its_logits = runner.finish(candidate, _part_of(state, batch, window), part, logits)
            found = [(hidden.float() - source_hidden.float()).abs().sum(-1), magnitude]
            if expected is not None:
                found += _token_metrics(its_logits, expected, next_ids[window])
            its_figures[(slice(len(found)), *window)] = torch.stack(found)
    return figures.cpu().numpy()


def _slices(runner: Runner, batch: Batch, logits: bool) -> Iterator[tuple[slice, slice]]:
    """Of windows and positions, each with about as many logits as the budget allows."""
    windows, positions = batch.ids.shape
    tokens = max(1, runner.budget.logit_values // vocabulary_size(runner)) if logits else windows * positions
    windows_at_once = max(1, tokens // positions)
    for window in range(0, windows, windows_at_once):
        for position in range(0, positions, tokens):
            yield slice(window, window + windows_at_once), slice(position, position + tokens)


def _part_of(state: State, batch: Batch, window: tuple[slice, slice]) -> State:
    """After the last layer, each position is on its own."""

    def cut(tensor: Tensor) -> Tensor:
        return tensor[window] if tensor.shape[:2] == batch.ids.shape else tensor[window[0]]

    return tree_map_only(Tensor, cut, state._replace(shared=None))


def _token_metrics(logits: Tensor, expected: _Prediction, next_ids: Tensor) -> list[Tensor]:
    log_probabilities = logits.float().log_softmax(-1)  # [windows, positions, vocabulary]
    nll = -log_probabilities.gather(-1, next_ids[..., None]).squeeze(-1)
    agrees = log_probabilities.max(-1).indices == expected.likeliest
    # In place, and so last: these are the largest arrays of a run.
    log_ratios = log_probabilities.sub_(expected.log_probabilities)
    kl = -log_ratios.mul_(expected.probabilities).sum(-1)
    return [kl, agrees.float(), nll]


def _add(measurement: Measurement, figures: np.ndarray, batch: Batch, logits: bool) -> None:
    difference, magnitude, kl, agrees, nll = figures
    counted = batch.mask.numpy()
    measurement.difference += float(difference[counted].sum(dtype=np.float64))
    measurement.magnitude += float(magnitude[counted].sum(dtype=np.float64))
    if logits:
        measurement.kl += _by_window(kl, counted)
        measurement.agrees += _by_window(agrees, counted)
        measurement.nll += _by_window(nll[:, :-1], batch.scored[:, 1:].numpy())


def _by_window(values: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    return [row[kept] for row, kept in zip(values, mask)]

"""How far builds are from their source."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orcasaq.artifact.evaluation import (
    EVALUATION_PLOT,
    Evaluation,
    TextRecord,
    is_chance,
    read_evaluation,
    write_evaluation,
)
from orcasaq.artifact.naming import find_builds
from orcasaq.artifact.reader import BuildReader
from orcasaq.documents import digest, write_atomically
from orcasaq.errors import OrcaError
from orcasaq.planning.tracing.tracer import find_layout
from orcasaq.plots import frontier_plot
from orcasaq.progress import tell
from orcasaq.source.checkpoint import HUB_ID, Checkpoint
from orcasaq.verifying.identity import SourceIdentity

from . import texts
from .bootstrap import Estimate, estimate_mean, estimate_percentile
from .running.bookmark import Bookmark
from .running.branches import Trial
from .running.built import Built
from .running.measure import Measurement, measure_trials, vocabulary_size
from .running.runner import Runner
from .running.variants import Candidate


class EvaluatedBuild(NamedTuple):
    """One build's figures, and any reasons not to trust them."""

    place: Path | str  # Its folder, or its Hub id.
    reader: BuildReader
    evaluation: Evaluation
    warnings: list[str]

    def as_plain_data(self) -> dict[str, Any]:
        return {"build": str(self.place), "warnings": list(self.warnings)} | self.evaluation.model_dump()


Readers = dict[Path | str, BuildReader]


def evaluate_builds(
    builds: Sequence[str | Path],
    source: str | Path,
    text: str | Path | None,
    *,
    max_tokens: int,
    window: int,
    revision: str | None,
    device: str,
    dtype: str,
    progress: bool,
    resume_in: Path | None = None,
) -> list[EvaluatedBuild]:
    """The arguments are those of `firefly_bridge.evaluate`, and a folder in which to save an unfinished read."""
    readers = _open_builds(builds)
    corpus = texts.read_corpus(texts.EVALUATION if text is None else text)
    _refuse_calibration_text(readers, corpus)

    first = next(iter(readers.values()))
    checkpoint = first.open_source(source, revision)
    _refuse_wrong_source(readers, lambda reader: _may_be_source_of(reader, checkpoint))
    layout = find_layout(checkpoint, first.family)
    runner = Runner(layout, device, dtype)
    windows = texts.cut_windows(corpus, runner.tokenizer, window, max_tokens)
    batches = texts.make_batches(windows, tokens=runner.budget.run_tokens)
    candidates = [built_candidate(runner, reader) for reader in readers.values()]

    identity = SourceIdentity(layout, progress)
    runner.loader.surveyor = identity.surveyor
    bookmark = _bookmark(resume_in, readers, runner, batches) if resume_in else None
    trial = Trial([{}, *candidates], batches)
    (results_of_trial,) = measure_trials(runner, [trial], label="Evaluating" if progress else None, bookmark=bookmark)
    reference, *measurements = results_of_trial
    _refuse_wrong_source(readers, identity.is_source_of)  # Only now is the source's checksum known.
    identity.refuse_damage()
    warnings = reasons_for_doubt(reference.perplexity, runner, progress)

    longest = max(batch.ids.shape[1] for batch in batches)
    used = TextRecord(name=corpus.name, tokens=texts.count_tokens(batches), window=longest)
    results = []
    for (place, reader), measured in zip(readers.items(), measurements):
        evaluation = summarize(measured, reference, used, runner.dtype_name, reader.tensor_bytes)
        results.append(EvaluatedBuild(place, reader, evaluation, warnings))
    _save(results, vocabulary_size(runner), progress)
    if bookmark:
        bookmark.discard()
    return results


def built_candidate(runner: Runner, reader: BuildReader) -> Candidate:
    """The weights that a build holds."""
    return Built(reader, reader.arrange(runner.layout.source)).candidate(runner.sites)


def reasons_for_doubt(source_perplexity: float, runner: Runner, progress: bool) -> list[str]:
    """About any figure that is measured against this source. With `progress`, they are also shown at once."""
    warnings = list(filter(None, [warning_of_chance(source_perplexity, runner), runner.warning]))
    if progress:
        for warning in warnings:
            tell(f"Warning: {warning}")
    return warnings


def warning_of_chance(source_perplexity: float, runner: Runner) -> str | None:
    vocabulary = vocabulary_size(runner)
    if not is_chance(source_perplexity, vocabulary):
        return None
    return (
        "The source itself predicts no better than chance, so figures measured against it mean nothing. "
        f"Its perplexity is {source_perplexity:,.1f} with a vocabulary of {vocabulary:,}. "
        "Check its weights, config and tokenizer, and the text."
    )


def summarize(
    measured: Measurement, reference: Measurement, text: TextRecord, dtype: str, tensor_bytes: int
) -> Evaluation:
    """A build's figures, from its measurement and the source's own."""
    change = _perplexity_change(measured, reference)
    kl_mean = estimate_mean(measured.kl)
    kl_p99 = estimate_percentile(measured.kl, 99)
    top1 = estimate_mean(measured.agrees)
    return Evaluation(
        dtype=dtype,
        text=text,
        tensor_bytes=tensor_bytes,
        source_perplexity=reference.perplexity,
        perplexity=measured.perplexity,
        perplexity_change=change.value,
        perplexity_change_interval=change.interval,
        kl_mean=kl_mean.value,
        kl_mean_interval=kl_mean.interval,
        kl_p99=kl_p99.value,
        kl_p99_interval=kl_p99.interval,
        top1=top1.value,
        top1_interval=top1.interval,
    )


def _bookmark(folder: Path, readers: Readers, runner: Runner, batches: list[texts.Batch]) -> Bookmark:
    builds = [reader.manifest and reader.manifest.crc32 for reader in readers.values()]
    tokens = [batch.ids.tolist() for batch in batches]
    return Bookmark(folder / ".evaluation", digest([builds, tokens, runner.layout.source.file_stamps()]))


def _perplexity_change(measured: Measurement, reference: Measurement) -> Estimate:
    log_ratio = estimate_mean(measured.nll) - estimate_mean(reference.nll)
    change = measured.perplexity / reference.perplexity - 1
    return Estimate(change, np.expm1(log_ratio.resampled), log_ratio.windows)


def _open_builds(builds: Sequence[str | Path]) -> Readers:
    if not builds:
        raise OrcaError("there is nothing to evaluate: give at least one build")
    readers: Readers = {}
    for build in builds:
        if isinstance(build, str) and HUB_ID.fullmatch(build) and not Path(build).exists():
            readers[build] = BuildReader(build)
        else:
            readers |= {folder: BuildReader(folder) for folder in find_builds(build)}
    return readers


def _refuse_calibration_text(readers: Readers, corpus: texts.Corpus) -> None:
    for folder, reader in readers.items():
        calibration = reader.manifest.calibration if reader.manifest else None
        if calibration and calibration.sha256 == corpus.sha256:
            raise OrcaError(f"{folder} was calibrated on this same text, so the result would flatter it")


def _may_be_source_of(reader: BuildReader, source: Checkpoint) -> bool:
    return reader.manifest is None or reader.manifest.source.fingerprint == source.fingerprint


def _refuse_wrong_source(readers: Readers, is_source_of: Callable[[BuildReader], bool]) -> None:
    for place, reader in readers.items():
        if reader.manifest and not is_source_of(reader):
            raise OrcaError(
                f"{place} was not made from this source: its own, {reader.manifest.source.name}, had other weights"
            )


def _save(results: list[EvaluatedBuild], vocabulary: int, progress: bool) -> None:
    """Beside each of OrcaSAQ's own builds, where `publish` looks."""
    ours = []
    series = defaultdict(list)
    for result in results:
        manifest = result.reader.manifest
        if manifest and isinstance(result.place, Path) and os.access(result.place, os.W_OK):
            ours.append((result.place, manifest, result.evaluation))
            point = (result.evaluation.tensor_bytes, result.evaluation.kl_mean, manifest.label)
            series[f"{manifest.policy['name']}, {manifest.rounding}"].append(point)
    if not ours:
        return
    plot = frontier_plot(series)
    for folder, manifest, evaluation in ours:
        if _has_sounder_figures(folder, evaluation, vocabulary):
            if progress:
                tell(f"{folder} keeps its earlier figures, which are sounder than these.")
            continue
        write_atomically(folder / EVALUATION_PLOT, plot)
        write_evaluation(folder, manifest, evaluation)


def _has_sounder_figures(folder: Path, evaluation: Evaluation, vocabulary: int) -> bool:
    """A quick check must not replace what the card shows, or what makes `publish` refuse the build."""
    try:
        earlier = read_evaluation(folder)
    except OrcaError:  # A damaged file is better replaced.
        return False
    return earlier is not None and earlier.soundness(vocabulary) > evaluation.soundness(vocabulary)

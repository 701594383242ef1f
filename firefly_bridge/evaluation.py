"""How far builds are from their source."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from orcasaq.artifact.evaluation import EVALUATION_PLOT, Evaluation, write_evaluation
from orcasaq.artifact.naming import find_builds
from orcasaq.artifact.reader import BuildReader
from orcasaq.documents import write_atomically
from orcasaq.errors import OrcaError
from orcasaq.planning.layout import Layout
from orcasaq.plots import frontier_plot
from orcasaq.verifying.identity import SourceIdentity

from . import texts
from .running.measure import Measurement, interval, mean, measure, resampled_means, resamples
from .running.runner import Runner
from .running.variants import Built, Candidate

WINDOW = 256
MAX_TOKENS = 16384


def evaluate(
    builds: str | Path | Iterable[str | Path],
    source: str | Path,
    text: str | Path | None = None,
    *,
    max_tokens: int = MAX_TOKENS,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: bool = True,
) -> list[dict[str, Any]]:
    """One result for each build. Those of OrcaSAQ's builds are also saved beside them, for the model card."""
    given = [builds] if isinstance(builds, str | Path) else builds
    readers = {folder: BuildReader(folder) for build in given for folder in find_builds(build)}
    corpus, first = texts.read_corpus(text or texts.EVALUATION), next(iter(readers.values()))
    runner = Runner(Layout(first.open_source(source, revision), first.family), device, dtype)
    identity = SourceIdentity(runner.layout, progress)
    for folder, reader in readers.items():
        if reader.manifest and not identity.is_source_of(reader):
            raise OrcaError(f"{folder} was not made from this source: its own is {reader.manifest.source.name}")
        if reader.manifest and reader.manifest.calibration and reader.manifest.calibration.sha256 == corpus.sha256:
            raise OrcaError(f"{folder} was calibrated on this same text, so the result would flatter it")
    batches = texts.make_batches(texts.cut_windows(corpus, runner.tokenizer, WINDOW, max_tokens))
    candidates = [built_candidate(runner, reader) for reader in readers.values()]
    reference, *measured = measure(runner, [{}, *candidates], batches, label="Evaluating" if progress else None)
    about = {
        "format": 2,
        "dtype": runner.dtype_name,
        "text": {"name": corpus.name, "tokens": texts.count_tokens(batches)},
    }
    results = {
        folder: about | {"tensor_bytes": reader.tensor_bytes} | statistics(measurement, reference)
        for (folder, reader), measurement in zip(readers.items(), measured)
    }
    _save(readers, results)
    return [{"build": str(folder)} | result for folder, result in results.items()]


def built_candidate(runner: Runner, reader: BuildReader) -> Candidate:
    built = Built(reader)
    # An unchanged head needn't be swapped for every window.
    return {
        site: built for site in runner.sites if site not in runner.outer_sites or built.differs(site, runner.layout)
    }


def statistics(measured: Measurement, reference: Measurement) -> dict[str, Any]:
    tails = [np.percentile(np.concatenate([measured.kl[n] for n in draw]), 99) for draw in resamples(len(measured.kl))]
    return {
        "source_perplexity": reference.perplexity,
        "perplexity": measured.perplexity,
        "perplexity_change": measured.perplexity / reference.perplexity - 1,
        "perplexity_change_interval": interval(
            np.expm1(resampled_means(measured.nll) - resampled_means(reference.nll))
        ),
        "kl_mean": mean(measured.kl),
        "kl_mean_interval": interval(resampled_means(measured.kl)),
        "kl_p99": float(np.percentile(np.concatenate(measured.kl), 99)),
        "kl_p99_interval": interval(np.array(tails)),
        "top1": mean(measured.agrees),
        "top1_interval": interval(resampled_means(measured.agrees)),
    }


def _save(readers: dict[Path, BuildReader], results: dict[Path, dict[str, Any]]) -> None:
    ours = {
        folder: reader.manifest for folder, reader in readers.items() if reader.manifest and os.access(folder, os.W_OK)
    }
    series = defaultdict(list)
    for folder, manifest in ours.items():
        point = (results[folder]["tensor_bytes"], results[folder]["kl_mean"], manifest.label)
        series[f"{manifest.policy['name']}, {manifest.rounding}"].append(point)
    plot = frontier_plot(series) if ours else b""
    for folder, manifest in ours.items():
        write_atomically(folder / EVALUATION_PLOT, plot)
        write_evaluation(folder, manifest, Evaluation(**results[folder]))

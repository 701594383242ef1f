"""Task metrics: perplexity, or a function of the user's."""

import importlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from orcasaq.errors import OrcaError

from .. import texts
from ..running.measure import measure
from ..running.runner import Runner
from ..running.variants import Candidate
from ..running.whole import whole_model

PLAIN_TEXT_TOKENS = 16384
MAX_TOKENS = 262_144  # Their hidden states are all in memory.


class Metric(NamedTuple):
    """A number that says how good a model is. `values` gives one for each candidate."""

    name: str
    higher_is_better: bool
    values: Callable[[Sequence[Candidate]], list[float]]

    def loss(self, value: float) -> float:
        """The value, signed so that lower is better."""
        return -value if self.higher_is_better else value

    def passes(self, value: float, threshold: float) -> bool:
        return self.loss(value) <= self.loss(threshold)


def make_metric(runner: Runner, name: str, file: Path | None, max_length: int) -> Metric:
    """`name` is perplexity or module:function. The other arguments are for perplexity's text."""
    if name == "perplexity":
        return _perplexity(runner, file, max_length)
    if file:
        raise OrcaError("--eval is the text for perplexity; a metric of your own brings its own data")
    return _users_metric(runner, name)


def _perplexity(runner: Runner, file: Path | None, max_length: int) -> Metric:
    corpus = texts.read_corpus(file or texts.EVALUATION)
    if file and file.suffix.lower() not in (".json", ".jsonl"):
        windows = texts.cut_windows(corpus, runner.tokenizer, max_length, PLAIN_TEXT_TOKENS)
    else:
        windows = [_window(runner.tokenizer, sample, max_length) for sample in corpus.samples]
    if sum(len(window.ids) for window in windows) > MAX_TOKENS:
        raise OrcaError(f"{corpus.name} is over the limit of {MAX_TOKENS:,} tokens for perplexity")
    scorable = [window for window in windows if len(window.ids) > window.first_scored]
    if not scorable:
        raise OrcaError(f"{corpus.name} has no tokens to score within {max_length}")
    batches = texts.make_batches(scorable)

    def values(candidates: Sequence[Candidate]) -> list[float]:
        results = measure(runner, candidates, batches, label="Perplexity")
        return [result.perplexity for result in results]

    return Metric("perplexity", higher_is_better=False, values=values)


def _window(tokenizer: Any, sample: str | texts.Chat, max_length: int) -> texts.Window:
    """As Firefly scores them: text gets a BOS token, and only a chat's reply counts."""
    if isinstance(sample, str):
        ids = tokenizer(sample).input_ids
        bos = tokenizer.bos_token_id
        if bos is not None and ids[:1] != [bos]:
            ids = [bos, *ids]
        return texts.Window(ids[:max_length])
    if not tokenizer.chat_template:
        raise OrcaError("chat samples need a chat template, and this model's tokenizer has none")
    prompt = texts.Chat(sample.messages[:-1])
    prompt_ids = tokenizer(prompt.rendered(tokenizer, for_reply=True), add_special_tokens=False).input_ids
    ids = tokenizer(sample.rendered(tokenizer), add_special_tokens=False).input_ids
    return texts.Window(ids[:max_length], first_scored=len(prompt_ids))


def _users_metric(runner: Runner, name: str) -> Metric:
    module_name, _, function_name = name.partition(":")
    if not module_name or not function_name:
        raise OrcaError(f"metric must be perplexity or module:function, not {name!r}")
    function = _import_function(module_name, function_name)

    def values(candidates: Sequence[Candidate]) -> list[float]:
        results = []
        for candidate in candidates:
            with whole_model(runner, candidate) as model:
                result = function(model, runner.tokenizer)
            if not isinstance(result, SupportsFloat) or not math.isfinite(result):
                raise OrcaError(f"the metric {name} must return a finite number, not {result!r}")
            results.append(float(result))
        return results

    return Metric(
        name=str(getattr(function, "metric_name", function_name)),
        higher_is_better=bool(getattr(function, "higher_is_better", True)),
        values=values,
    )


def _import_function(module_name: str, function_name: str) -> Callable[..., object]:
    folder = os.getcwd()
    sys.path.append(folder)  # Last, so that it shadows nothing.
    try:
        return getattr(importlib.import_module(module_name), function_name)
    except (ImportError, AttributeError) as error:
        raise OrcaError(f"can't import the metric {module_name}:{function_name}: {error}") from error
    finally:
        sys.path.remove(folder)

"""Task metrics, and the bar that a recipe must clear."""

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

PLAIN_TEXT_TOKENS = 16384
MAX_TOKENS = 262_144  # Their hidden states are all in memory.


class Metric(NamedTuple):
    name: str
    higher_is_better: bool
    values: Callable[[Sequence[Candidate]], list[float]]

    def loss(self, value: float) -> float:
        return -value if self.higher_is_better else value


class Bar(NamedTuple):
    mode: str
    value: float

    @classmethod
    def parse(cls, text: str) -> "Bar":
        mode, _, number = text.strip().lower().partition(":")
        try:
            if mode.strip() in ("rel", "abs") and 0 <= float(number) < math.inf:
                return cls(mode.strip(), float(number))
        except ValueError:
            pass
        raise OrcaError(f"a bar is rel:X or abs:X with X at least 0, such as rel:0.01 for 1%, not {text!r}")

    def threshold(self, baseline: float, metric: Metric) -> float:
        slack = self.value * abs(baseline) if self.mode == "rel" else self.value
        return baseline - slack if metric.higher_is_better else baseline + slack


def make_metric(runner: Runner, name: str, file: Path | None, max_length: int) -> Metric:
    if name != "perplexity":
        if file:
            raise OrcaError("--eval is the text for perplexity; a metric of your own brings its own data")
        return _users_metric(runner, name)
    samples = texts.read_corpus(file or texts.EVALUATION)
    if file and file.suffix.lower() not in (".json", ".jsonl"):
        windows = texts.cut_windows(samples, runner.tokenizer, max_length, PLAIN_TEXT_TOKENS)
    else:
        windows = [_window(runner.tokenizer, sample, max_length) for sample in samples.samples]
    if sum(len(window.ids) for window in windows) > MAX_TOKENS:
        raise OrcaError(f"{samples.name} is over the limit of {MAX_TOKENS:,} tokens for perplexity")
    batches = texts.make_batches(window for window in windows if len(window.ids) > window.first_scored)
    if not batches:
        raise OrcaError(f"{samples.name} has no tokens to score within {max_length}")
    return Metric(
        name,
        False,
        lambda candidates: [result.perplexity for result in measure(runner, candidates, batches, label="Perplexity")],
    )


def _window(tokenizer: Any, sample: str | texts.Chat, max_length: int) -> texts.Window:
    """As Firefly scores them: text gets a BOS token, and only a chat's reply counts."""
    if isinstance(sample, str):
        ids, start = tokenizer(sample).input_ids, tokenizer.bos_token_id
        return texts.Window(([start, *ids] if start is not None and ids[:1] != [start] else ids)[:max_length])
    if not tokenizer.chat_template:
        raise OrcaError("chat samples need a chat template, and this model's tokenizer has none")
    turns = [{"role": role, "content": content} for role, content in sample._asdict().items()]
    prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, return_dict=False)
    return texts.Window(tokenizer.apply_chat_template(turns, return_dict=False)[:max_length], len(prompt))


def _users_metric(runner: Runner, name: str) -> Metric:
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise OrcaError(f"metric must be perplexity or module:function, not {name!r}")
    sys.path.append(os.getcwd())  # Last, so that it shadows nothing.
    try:
        function = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise OrcaError(f"can't import the metric {name}: {error}") from error
    finally:
        sys.path.remove(os.getcwd())

    def value(candidate: Candidate) -> float:
        with runner.whole(candidate) as model:
            result = function(model, runner.tokenizer)
        if not isinstance(result, SupportsFloat) or not math.isfinite(result):
            raise OrcaError(f"the metric {name} must return a finite number, not {result!r}")
        return float(result)

    higher = bool(getattr(function, "higher_is_better", True))
    return Metric(
        str(getattr(function, "metric_name", attribute)), higher, lambda candidates: list(map(value, candidates))
    )

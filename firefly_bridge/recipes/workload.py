"""A model and the text to run it on: what every Firefly verb starts from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orcasaq.progress import tell

from .. import texts
from ..running.runner import Runner
from ..running.skeleton import pick_device
from ..schemes import dtype_for

FIREFLY_MAX_LENGTH = 32
PLAIN_TEXT_WINDOW = 256
PLAIN_TEXT_TOKENS = 2048


@dataclass(frozen=True)
class Workload:
    """What the user asked to run, and where. Making one opens nothing."""

    model: str
    inputs: Path
    device: str = "auto"
    dtype: str = "auto"
    include_padding: bool = False

    def open_runner(self, scheme_name: str | None = None) -> Runner:
        dtype = dtype_for(scheme_name, self.dtype, pick_device(self.device))
        runner = Runner.open(self.model, self.device, dtype)
        if runner.warning:
            tell(f"Warning: {runner.warning}")
        return runner

    def batches(self, runner: Runner) -> list[texts.Batch]:
        """For measuring. They are padded to full width only if padding counts."""
        if self.include_padding:
            return self.padded_batches(runner)
        windows, _ = self._windows(runner)
        return texts.make_batches(windows, _pad_token(runner.tokenizer))

    def padded_batches(self, runner: Runner) -> list[texts.Batch]:
        """In order and of one width, as Firefly runs them and as a reference stores them."""
        windows, width = self._windows(runner)
        pads_left = runner.tokenizer.padding_side == "left"
        return texts.make_batches(windows, _pad_token(runner.tokenizer), width, self.include_padding, pads_left)

    def _windows(self, runner: Runner) -> tuple[list[texts.Window], int]:
        """With their full width. Each text of Firefly's .json is one window, cut at the file's max_length."""
        corpus = texts.read_corpus(self.inputs)
        if self.inputs.suffix.lower() == ".json":
            width = corpus.max_length or FIREFLY_MAX_LENGTH
            samples = [texts.plain(sample) for sample in corpus.samples]
            encoded = runner.tokenizer(samples, truncation=True, max_length=width)
            windows = [texts.Window(ids) for ids in encoded.input_ids]
        else:
            windows = texts.cut_windows(corpus, runner.tokenizer, PLAIN_TEXT_WINDOW, PLAIN_TEXT_TOKENS)
            width = max(len(window.ids) for window in windows)
        return windows, width


def _pad_token(tokenizer: Any) -> int:
    if tokenizer.pad_token_id is not None:
        return tokenizer.pad_token_id
    return tokenizer.eos_token_id or 0

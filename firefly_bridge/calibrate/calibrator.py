"""Running the source layer by layer, and handing each matrix to the rounding with all that it saw."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import torch

from orcasaq.artifact.manifest import CALIBRATION_TOKENS, CALIBRATION_WINDOW, CalibrationText
from orcasaq.planning.layout import Layout
from orcasaq.progress import progress_bar
from orcasaq.rounding.calibration import Actions, PackedRows, RoundedLayer
from orcasaq.source.slabs import Slab

from .. import texts
from ..running.runner import Runner
from ..running.sites import Site
from ..running.watching import Watch, Watched
from .coverage import too_short
from .layers import LayerRounder
from .openings import opening_batches
from .products import Products


class FeedbackCalibrator:
    """The converter's `Calibrator`. It yields packed rows, and writes nothing."""

    def __init__(
        self, layout: Layout, calib: str | Path | None, device: str, max_tokens: int | None, window: int | None
    ) -> None:
        corpus = texts.read_corpus(texts.CALIBRATION if calib is None else calib)
        max_tokens = CALIBRATION_TOKENS if max_tokens is None else max_tokens
        window = CALIBRATION_WINDOW if window is None else window
        runner = Runner(layout, device)
        windows = texts.cut_windows(corpus, runner.tokenizer, window, max_tokens)
        batches = texts.make_batches(windows, tokens=runner.budget.run_tokens)
        tokens = texts.count_tokens(batches)
        self.text = CalibrationText(
            name=corpus.name, sha256=corpus.sha256, tokens=tokens, max_tokens=max_tokens, window=window
        )
        self.notes = [note for note in (runner.warning, too_short(runner, tokens)) if note]
        self.tensors = {site.tensor for site in runner.sites if _is_calibrated(site, runner)}
        self._runner = runner
        self._batches = [*opening_batches(batches, runner), *batches]

    def round(self, actions: Actions, progress: bool) -> Iterator[RoundedLayer]:
        runner = self._runner
        sites = {site for site in runner.sites if site.tensor in actions}
        watch = Watch(sites, lambda _, stack: Products(len(stack), runner.device))
        with progress_bar("Calibrating", len(runner.places.turns), progress, "layer") as bar, _in_tensor_cores():
            stream = runner.watch(self._batches, watch, bar.update)
            for layer, watched in groupby(stream, key=lambda each: next(iter(each.weights)).tensor.layer):
                yield RoundedLayer(layer, self._round_layer(watched, actions))

    def _round_layer(self, layer: Iterable[Watched[Products]], actions: Actions) -> Iterator[PackedRows]:
        rounder = LayerRounder(self._runner, actions)
        with self._runner.explaining_memory():
            for watched in layer:
                yield from rounder.round(watched)


def _is_calibrated(site: Site, runner: Runner) -> bool:
    """Whether each of its linear layers is just one part of a tensor in the build, with the same rows."""
    tensor = site.tensor
    is_linear = site is runner.places.head or (site.matrices and tensor.layer is not None)
    if not is_linear or site.conversion or site.forms != [tensor]:
        return False
    if site.experts:
        return len(tensor.parts) == site.matrices
    return tensor.parts == (Slab.whole(tensor.parts[0].weight),)


@contextmanager
def _in_tensor_cores() -> Iterator[None]:
    """On CUDA. Ten bits of mantissa would blur a measurement, but they are plenty for a Hessian."""
    products = torch.backends.cuda.matmul
    before = products.fp32_precision
    products.fp32_precision = "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before

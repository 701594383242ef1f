"""Running the source layer by layer, and rounding each matrix by what it saw: Hessians, grids, feedback, pack."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from orcasaq.artifact.manifest import CALIBRATION_TOKENS, CALIBRATION_WINDOW, CalibrationText
from orcasaq.formats.quant import Packed
from orcasaq.formats.safetensors import Read
from orcasaq.planning.layout import Layout
from orcasaq.planning.tensors import ModelTensor
from orcasaq.progress import progress_bar
from orcasaq.rounding.calibration import PackedRows, RoundedLayer
from orcasaq.rounding.kernels.matrices import pack
from orcasaq.rounding.methods import Quantize, Rounding
from orcasaq.rounding.slabs import quantize_slab
from orcasaq.source.slabs import Slab
from orcasaq.threads import default_threads, map_in_order

from .. import texts
from ..running.runner import Runner
from ..running.sites import Site
from ..running.watching import Watch, Watched
from .feedback import Curvature, curvature, round_with_feedback
from .hessians import Moments

Actions = Mapping[ModelTensor, Sequence[Quantize]]


class _Grids(NamedTuple):
    scales: np.ndarray  # [matrices, rows, groups]
    biases: np.ndarray


class FeedbackCalibrator:
    """The converter's `Calibrator`. It yields packed rows, and writes nothing."""

    def __init__(
        self, layout: Layout, calib: str | Path | None, device: str, max_tokens: int | None, window: int | None
    ) -> None:
        corpus = texts.read_corpus(texts.CALIBRATION if calib is None else calib)
        max_tokens = CALIBRATION_TOKENS if max_tokens is None else max_tokens
        window = CALIBRATION_WINDOW if window is None else window
        self._runner = Runner(layout, device)
        windows = texts.cut_windows(corpus, self._runner.tokenizer, window, max_tokens)
        self._batches = texts.make_batches(windows, tokens=self._runner.budget.run_tokens)
        self.text = CalibrationText(
            name=corpus.name,
            sha256=corpus.sha256,
            tokens=texts.count_tokens(self._batches),
            max_tokens=max_tokens,
            window=window,
        )
        # The rest get no data: the head, the embedding, MTP layers and the halves of kv_b_proj.
        self.tensors = {site.tensor for site in self._runner.sites if _is_calibrated(site)}

    def round(self, actions: Actions, progress: bool) -> Iterator[RoundedLayer]:
        sites = {site for site in self._runner.sites if site.tensor in actions}
        with progress_bar("Calibrating", len(self._runner.layers), progress, "layer") as bar:
            stream = self._runner.watch(self._batches, Watch(sites, self._moments_for), bar.update)
            for layer, watched in groupby(stream, key=lambda each: next(iter(each.weights)).tensor.layer):
                yield RoundedLayer(layer, _round_layer(watched, actions))

    def _moments_for(self, site: Site, stack: range) -> Moments:
        prior = torch.tensor(self._runner.loader.importance(site.tensor), device=self._runner.device)
        return Moments(len(stack), prior)


def _round_layer(layer: Iterable[Watched[Moments]], actions: Actions) -> Iterator[PackedRows]:
    for watched in layer:
        yield from round_siblings(watched, actions)


def round_siblings(watched: Watched[Moments], actions: Actions) -> Iterator[PackedRows]:
    """Such as gate and up, which need one Hessian and one factorisation."""
    its_curvature = curvature(watched.watcher.take_hessians())
    for site, weights in watched.weights.items():
        parts = site.tensor.parts[watched.stack.start : watched.stack.stop]
        its_actions = actions[site.tensor]
        first_row = watched.stack.start * weights.shape[1]
        for action, grids in zip(its_actions, _fit_grids(parts, watched.read, its_curvature, its_actions)):
            scales = torch.from_numpy(grids.scales).to(weights.device)
            biases = torch.from_numpy(grids.biases).to(weights.device)
            codes = round_with_feedback(weights.float(), scales, biases, action.quant.bits, its_curvature)
            yield PackedRows(site.tensor, action, first_row, _pack(codes, grids, action))


def _fit_grids(
    parts: Sequence[Slab], read: Read, its_curvature: Curvature, actions: Sequence[Quantize]
) -> list[_Grids]:
    """For each action: the data-free fit, with each column weighted by its Hessian's diagonal."""
    searches = [action._replace(rounding=Rounding.SEARCH.at(action.quant.bits)) for action in actions]
    diagonals = its_curvature.importance.cpu().numpy()
    pieces = [(piece, diagonal) for part, diagonal in zip(parts, diagonals) for _, piece in part.pieces()]

    def fit(piece: tuple[Slab, np.ndarray]) -> list[Packed]:
        slab, diagonal = piece
        return quantize_slab(slab, read, searches, diagonal)

    grids = []
    for fits in zip(*map_in_order(fit, pieces, default_threads())):
        shape = (len(parts), -1, fits[0].scales.shape[1])
        scales = np.concatenate([each.scales for each in fits])
        biases = np.concatenate([each.biases for each in fits])
        grids.append(_Grids(scales.reshape(shape), biases.reshape(shape)))
    return grids


def _is_calibrated(site: Site) -> bool:
    """Whether each of its linear layers is just one part of a tensor in the build, with the same rows."""
    tensor = site.tensor
    if not site.matrices or site.conversion or site.forms != [tensor] or tensor.layer is None:
        return False
    if site.experts:
        return len(tensor.parts) == site.matrices
    return tensor.parts == (Slab.whole(tensor.parts[0].weight),)


def _pack(codes: torch.Tensor, grids: _Grids, action: Quantize) -> Packed:
    on_host = codes.to(torch.uint8).contiguous().cpu().numpy()  # [matrices, rows, columns]
    words = map_in_order(lambda matrix: pack(matrix, action.quant), on_host, default_threads())
    weight = np.concatenate(list(words))
    return Packed(weight, grids.scales.reshape(len(weight), -1), grids.biases.reshape(len(weight), -1))

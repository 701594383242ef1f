"""Running the source layer by layer, and rounding each matrix by what it saw: Hessians, grids, feedback, pack."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from orcasaq.artifact.manifest import CalibrationText
from orcasaq.formats.quant import Packed
from orcasaq.planning.layout import Layout
from orcasaq.planning.tensors import ModelTensor
from orcasaq.progress import progress_bar
from orcasaq.rounding.calibration import PackedRows, RoundedLayer
from orcasaq.rounding.importance import importance
from orcasaq.rounding.kernels.matrices import pack
from orcasaq.rounding.methods import Quantize, Rounding
from orcasaq.rounding.slabs import quantize_slab
from orcasaq.source.slabs import Slab
from orcasaq.threads import default_threads, map_in_order

from .. import texts
from ..running.modules import Linear
from ..running.runner import Runner, Seen
from ..running.sites import Site
from .feedback import Curvature, curvature, round_with_feedback
from .hessians import hessian

WINDOW = 512
MAX_TOKENS = 32768
STACK_VALUES = 1 << 25  # Experts are rounded together up to this many Hessian or weight values.

Actions = Mapping[ModelTensor, Sequence[Quantize]]


class _Grids(NamedTuple):
    scales: np.ndarray  # [matrices, rows, groups]
    biases: np.ndarray


class FeedbackCalibrator:
    """The converter's `Calibrator`. It yields packed rows, and writes nothing."""

    def __init__(self, layout: Layout, calib: str | Path | None, device: str) -> None:
        corpus = texts.read_corpus(calib or texts.CALIBRATION)
        self._layout = layout
        self._runner = Runner(layout, device)
        windows = texts.cut_windows(corpus, self._runner.tokenizer, WINDOW, MAX_TOKENS)
        self._batches = texts.make_batches(windows)
        self.text = CalibrationText(name=corpus.name, sha256=corpus.sha256, tokens=texts.count_tokens(self._batches))
        # The rest get no data: the head, the embedding, MTP layers and the halves of kv_b_proj.
        self.tensors: set[ModelTensor] = set()
        for sites in self._runner.layer_sites:
            self.tensors.update(site.tensor for site in sites if _is_calibrated(site, layout))

    def round(self, actions: Actions, progress: bool) -> Iterator[RoundedLayer]:
        layers = self._runner.activations(self._batches, lambda site: site.tensor in actions)
        with progress_bar("Calibrating", len(self._runner.layers), progress, "layer") as bar:
            for sites, seen in layers:
                if sites:
                    yield RoundedLayer(sites[0].tensor.layer, self._round_layer(sites, seen, actions))
                bar.update()

    def _round_layer(self, sites: list[Site], seen: dict[Linear, list[Seen]], actions: Actions) -> Iterator[PackedRows]:
        for siblings in _sharing_inputs(sites, seen):
            yield from self._round_siblings(siblings, seen, actions)

    def _round_siblings(
        self, siblings: list[Site], seen: dict[Linear, list[Seen]], actions: Actions
    ) -> Iterator[PackedRows]:
        first = siblings[0]
        rows, columns = first.tensor.shape[-2:]
        prior = torch.tensor(importance(self._layout, first.tensor), device=self._runner.device)
        stack_size = max(1, STACK_VALUES // (columns * max(rows, columns)))
        for start in range(0, len(first.linears), stack_size):
            stack = slice(start, start + stack_size)
            hessians = torch.stack([hessian(seen[linear], prior) for linear in first.linears[stack]])
            its_curvature = curvature(hessians)
            del hessians  # As large as the curvature, and not needed for the rounding.
            for site in siblings:
                yield from self._round_stack(site, stack, its_curvature, actions[site.tensor])

    def _round_stack(
        self, site: Site, stack: slice, its_curvature: Curvature, actions: Sequence[Quantize]
    ) -> Iterator[PackedRows]:
        weights = torch.stack([linear.weight for linear in site.linears[stack]]).float()  # [matrices, rows, columns]
        first_row = stack.start * weights.shape[1]
        for action, grids in zip(actions, self._fit_grids(site.tensor, stack, its_curvature, actions)):
            scales = torch.from_numpy(grids.scales).to(weights.device)
            biases = torch.from_numpy(grids.biases).to(weights.device)
            codes = round_with_feedback(weights, scales, biases, action.quant.bits, its_curvature)
            yield PackedRows(site.tensor, action, first_row, _pack(codes, grids, action))

    def _fit_grids(
        self, tensor: ModelTensor, stack: slice, its_curvature: Curvature, actions: Sequence[Quantize]
    ) -> list[_Grids]:
        """For each action: the data-free fit, with each column weighted by its Hessian's diagonal."""
        searches = [action._replace(rounding=Rounding.SEARCH.at(action.quant.bits)) for action in actions]
        parts = tensor.parts[stack]
        diagonals = its_curvature.importance.cpu().numpy()

        def fit(number: int) -> list[Packed]:
            return quantize_slab(parts[number], self._layout.source.store.read, searches, diagonals[number])

        by_matrix = list(map_in_order(fit, range(len(parts)), default_threads()))
        grids = []
        for fits in zip(*by_matrix):
            grids.append(_Grids(np.stack([each.scales for each in fits]), np.stack([each.biases for each in fits])))
        return grids


def _is_calibrated(site: Site, layout: Layout) -> bool:
    """Whether each of its linear layers is just one part of a tensor in the build, with the same rows."""
    tensor = site.tensor
    if not site.linears or site.conversion or layout.split(tensor) != [tensor]:
        return False
    if tensor.role == "routed":
        return len(tensor.parts) == len(site.linears)
    return tensor.parts == (Slab.whole(tensor.parts[0].weight),)


def _pack(codes: torch.Tensor, grids: _Grids, action: Quantize) -> Packed:
    rows = codes.flatten(0, 1).cpu().numpy()
    return Packed(pack(rows, action.quant), grids.scales.reshape(len(rows), -1), grids.biases.reshape(len(rows), -1))


def _sharing_inputs(sites: list[Site], seen: dict[Linear, list[Seen]]) -> list[list[Site]]:
    """Such as gate and up, which then need one Hessian and one factorisation."""
    groups: dict[object, list[Site]] = defaultdict(list)
    for site in sites:
        inputs = []
        for linear in site.linears:
            inputs += [(each.rows.data_ptr(), each.rows.shape) for each in seen[linear]]
        groups[tuple(inputs) or site].append(site)
    return list(groups.values())

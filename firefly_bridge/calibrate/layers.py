"""Rounding one layer's matrices for every build: Hessians, their factors, and feedback."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from orcasaq.errors import OrcaError
from orcasaq.formats.dtypes import NotFinite
from orcasaq.formats.quant import Affine, Packed
from orcasaq.rounding.calibration import BITS_WORTH_CORRECTING, Actions, PackedRows
from orcasaq.rounding.methods import Quantize

from ..running.decoding import Piece
from ..running.runner import Runner
from ..running.sites import Site
from ..running.watching import Traffic, Watched
from .correcting import corrected
from .coverage import coverage_of
from .feedback import Curvature, curvature_of, round_with_feedback
from .hessians import pooled_moment, take_hessians
from .products import Products

_SHARE_FOR_LOOKUPS = 0.2  # Of a tied head's Hessian. As the embedding, all its columns count alike.

Rounded = tuple[Site, Quantize]


class LayerRounder:
    """What one build gets never depends on the other builds."""

    def __init__(self, runner: Runner, actions: Actions) -> None:
        self._runner = runner
        self._actions = actions
        self._pooled: Tensor | None = None
        self._entering: dict[Rounded, Packed] = {}  # The last stack's gate and up.

    def round(self, watched: Watched[Products]) -> Iterator[PackedRows]:
        """Siblings, such as gate and up, need one Hessian and one factorisation."""
        curvature = curvature_of(self._hessians(watched))
        coverage = coverage_of(watched.traffic) if watched.traffic and watched.stack.start == 0 else None
        for site, weights in watched.weights.items():
            first_row = watched.stack.start * weights.shape[1]
            for (action, inputs_from), builds in self._alike_builds(site, watched.traffic).items():
                wanted = weights
                if watched.traffic and inputs_from:
                    rounded = {entering: self._decoded(entering, its_action) for entering, its_action in inputs_from}
                    wanted = corrected(weights, watched.traffic, rounded)
                packed = self._round(site, wanted, curvature, action)
                if watched.traffic and site in watched.traffic.layer.entering:
                    self._entering[site, action] = packed
                yield PackedRows(site.tensor, builds, first_row, packed, coverage)

    def _hessians(self, watched: Watched[Products]) -> Tensor:
        site = next(iter(watched.weights))
        prior = torch.tensor(self._runner.loader.importance(site.tensor), device=self._runner.device).diag()
        if watched.traffic and site in watched.traffic.layer.entering:
            if self._pooled is None:
                self._pooled = pooled_moment(watched.traffic.into_layer(), prior)
            prior = self._pooled
        hessians = take_hessians(watched.watcher, prior)
        if site is self._runner.places.embedding:
            hessians *= 1 - _SHARE_FOR_LOOKUPS
            hessians.diagonal(dim1=1, dim2=2).add_(_SHARE_FOR_LOOKUPS)
        return hessians

    def _alike_builds(
        self, site: Site, traffic: Traffic | None
    ) -> dict[tuple[Quantize, tuple[Rounded, ...]], list[str]]:
        """Their names, by the site's action and by the rounded matrices that it is to make up for."""
        entering = traffic.layer.entering if traffic else []
        builds = defaultdict(list)
        for build, action in self._actions[site.tensor].items():
            inputs_from = () if site in entering else self._worth_correcting(entering, build)
            builds[action, inputs_from].append(build)
        return builds

    def _worth_correcting(self, entering: list[Site], build: str) -> tuple[Rounded, ...]:
        found = []
        for site in entering:
            action = self._actions.get(site.tensor, {}).get(build)
            if action and action.quant.bits <= BITS_WORTH_CORRECTING:
                found.append((site, action))
        return tuple(found)

    def _decoded(self, site: Site, action: Quantize) -> Tensor:
        piece = Piece(Affine(self._entering[site, action], action.quant), site.name)
        values = self._runner.loader.decoder.send([piece])()
        return values.view(-1, *site.tensor.shape[-2:])

    def _round(self, site: Site, weights: Tensor, curvature: Curvature, action: Quantize) -> Packed:
        """Rows don't depend on each other, so a matrix as large as a head is taken in parts."""
        matrices, rows, columns = weights.shape
        if matrices == 1:
            rows = max(1, self._runner.budget.stack_bytes // (columns * weights.itemsize))
        try:
            parts = [round_with_feedback(part, curvature, action) for part in weights.split(rows, 1)]
        except NotFinite as error:
            raise OrcaError(f"{site.tensor.name} holds {error}") from None
        return Packed(*map(np.concatenate, zip(*parts)))

"""Rounding small matrices of one tensor together. For an expert of 128 KB, the call costs more than the kernel."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ..formats.dtypes import NotFinite
from ..formats.encoded import Encoded
from ..rounding.kernels.matrices import quantize
from ..rounding.slabs import naming_non_finite
from ..source import slabs
from .chunks import Piece, Treatment
from .writer import Writer


class _Member(NamedTuple):
    piece: Piece
    matrix: Encoded


class Bundler:
    """Rounds and writes what it is given, by `finish` at the latest. Rows are rounded alike in any company."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._waiting: dict[Hashable, list[_Member]] = {}

    def add(self, piece: Piece, matrix: Encoded) -> None:
        key = (piece.treatment, matrix.dtype, len(matrix.scales), matrix.blocks.tobytes())
        bundle = self._waiting.setdefault(key, [])
        bundle.append(_Member(piece, matrix))
        if len(bundle) * matrix.codes.nbytes >= slabs.SLAB_BYTES // 2:
            self._round(self._waiting.pop(key))

    def finish(self) -> None:
        for bundle in self._waiting.values():
            self._round(bundle)
        self._waiting = {}

    def _round(self, bundle: list[_Member]) -> None:
        bundle.sort(key=lambda member: member.piece.row)
        treatment = bundle[0].piece.treatment
        try:
            results = quantize(_stacked(bundle), list(treatment.roundings), treatment.importance)
        except NotFinite:
            _name_the_culprit(bundle, treatment)
            raise
        runs = _adjoining(bundle)
        for (action, outputs), packed in zip(treatment.roundings.items(), results):
            arrays = packed.as_stored(action.dtype)
            for row, in_bundle in runs:
                for output in outputs:
                    self._writer.write(output, row, [array[in_bundle] for array in arrays])


def _stacked(bundle: list[_Member]) -> Encoded:
    first = bundle[0].matrix
    if len(bundle) == 1:
        return first
    codes = np.concatenate([member.matrix.codes for member in bundle])
    scales = np.concatenate([member.matrix.scales for member in bundle], axis=1)
    return Encoded(codes, first.dtype, np.ascontiguousarray(scales), first.blocks)


def _adjoining(bundle: list[_Member]) -> list[tuple[int, slice]]:
    """Runs of rows that lie together in the tensor too: the first one's place there, and theirs in the bundle."""
    runs: list[tuple[int, slice]] = []
    start = 0
    next_row = None
    for piece, matrix in bundle:
        stop = start + len(matrix.codes)
        if piece.row == next_row:
            row, earlier = runs.pop()
            runs.append((row, slice(earlier.start, stop)))
        else:
            runs.append((piece.row, slice(start, stop)))
        next_row = piece.row + len(matrix.codes)
        start = stop
    return runs


def _name_the_culprit(bundle: list[_Member], treatment: Treatment) -> None:
    for piece, matrix in bundle:
        with naming_non_finite(piece.slab.weight.stored):
            quantize(matrix, list(treatment.roundings), treatment.importance)

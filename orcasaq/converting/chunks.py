"""Cutting a job into chunks. Each reads a run of the source, and writes its share of every build at fixed offsets.

Chunks are independent and can be run twice, which is all that threads, resuming and clusters need.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..documents import digest
from ..formats.safetensors import Span, Stored
from ..planning.layout import Layout
from ..planning.plan import Build
from ..planning.tensors import ModelTensor
from ..rounding.importance import importances
from ..rounding.methods import Quantize, Rounding
from ..source.slabs import Slab
from ..verifying.survey import Extent, extents_of, in_chunks, in_file_order
from ..verifying.zeros import Dense, dense_tensors
from .writer import Output


class Piece(NamedTuple):
    """A slab, and what every build makes of it."""

    slab: Slab
    row: int  # Where in the model's tensor it starts.
    outputs: tuple[Output, ...]
    importance: np.ndarray | None


class Step(NamedTuple):
    """An extent and the pieces that lie in it: one, both halves of a transposed expert, or none if nothing uses it."""

    extent: Extent
    pieces: list[Piece]


class Chunk(NamedTuple):
    steps: list[Step]

    @property
    def key(self) -> str:
        """Its name in the journal. It follows from what it covers, wherever the source's files lie."""
        covered = []
        for step in self.steps:
            stored, span, _ = step.extent
            covered.append((stored.name, span.start - stored.start, span.nbytes))
        return digest(covered)[:16]

    @property
    def nbytes(self) -> int:
        return sum(step.extent.span.nbytes for step in self.steps)

    def spans(self) -> Iterator[Span]:
        for step in self.steps:
            yield step.extent.span
            for piece in step.pieces:
                yield from piece.slab.scale_spans()


def outputs_by_tensor(folders: dict[Build, Path]) -> dict[ModelTensor, tuple[Output, ...]]:
    outputs: dict[ModelTensor, tuple[Output, ...]] = defaultdict(tuple)
    for build, folder in folders.items():
        for entry in build.entries:
            outputs[entry.tensor] += (Output.of(build, entry, folder),)
    return dict(outputs)


def uses(rounding: Rounding, outputs: tuple[Output, ...]) -> bool:
    return any(isinstance(output.action, Quantize) and output.action.rounding is rounding for output in outputs)


class Chunks:
    """A job's chunks, in the order of the source's bytes. Together they cover every byte of it once.

    Calibrated tensors are only surveyed here.
    """

    def __init__(self, layout: Layout, outputs: dict[ModelTensor, tuple[Output, ...]]) -> None:
        self._source = layout.source
        self._dense = dense_tensors(layout)
        searched = [tensor for tensor in outputs if uses(Rounding.SEARCH, outputs[tensor])]
        importance_of = importances(layout, searched)
        self._parts_by_source: dict[str, list[Piece]] = defaultdict(list)
        for tensor, its_outputs in outputs.items():
            if uses(Rounding.CALIBRATED, its_outputs):
                continue
            for row, part in tensor.placed_parts():
                piece = Piece(part, row, its_outputs, importance_of.get(tensor))
                self._parts_by_source[part.weight.stored.name].append(piece)

    def __iter__(self) -> Iterator[Chunk]:
        return map(Chunk, in_chunks(self._sized_steps()))

    def _sized_steps(self) -> Iterator[tuple[Step, int]]:
        for stored in in_file_order(self._source):
            for step in self._steps(stored, self._dense.get(stored.name)):
                yield step, step.extent.span.nbytes

    def _steps(self, stored: Stored, dense: Dense | None) -> list[Step]:
        if stored.name not in self._parts_by_source:
            return [Step(extent, []) for extent in extents_of(stored, dense)]
        by_span: dict[Span, list[Piece]] = defaultdict(list)
        for part in self._parts_by_source[stored.name]:
            for row, slab in part.slab.pieces():
                by_span[slab.span].append(Piece(slab, part.row + row, part.outputs, part.importance))
        return [Step(Extent(stored, span, dense), by_span[span]) for span in sorted(by_span)]

"""Cutting a job into chunks. Each reads a run of one shard, and writes its share of every build at fixed offsets.

Chunks are independent and can be run twice, which is all that threads, resuming and clusters need.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..documents import digest
from ..formats.safetensors import Span, Stored
from ..planning.layout import Layout
from ..planning.plan import Build
from ..planning.tensors import ModelTensor
from ..rounding.importance import importances
from ..source.formulas import Formula
from ..source.slabs import Slab
from ..verifying.survey import Extent, extents_of, in_chunks, in_file_order
from ..verifying.zeros import Dense, dense_tensors
from .writer import Output


class Piece(NamedTuple):
    """A slab, and what every build makes of it."""

    slab: Slab | Formula
    row: int  # Where in the model's tensor it starts.
    outputs: tuple[Output, ...]
    importance: np.ndarray | None


class Step(NamedTuple):
    """An extent and the pieces that lie in it: mostly one, several if they interleave, or none if nothing uses it."""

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

    @property
    def span(self) -> Span:
        first = self.steps[0].extent.span
        return first._replace(stop=self.steps[-1].extent.span.stop)

    def spans(self) -> Iterator[Span]:
        for step in self.steps:
            yield step.extent.span
            for piece in step.pieces:
                yield from piece.slab.side_spans()


def outputs_by_tensor(folders: dict[Build, Path]) -> dict[ModelTensor, tuple[Output, ...]]:
    outputs: dict[ModelTensor, tuple[Output, ...]] = defaultdict(tuple)
    for build, folder in folders.items():
        for entry in build.entries:
            outputs[entry.tensor] += (Output.of(build, entry, folder),)
    return dict(outputs)


class Chunks:
    """A job's chunks, in the order of the source's bytes. Together they cover every byte of it once.

    What is calibrated is only surveyed here.
    """

    def __init__(self, layout: Layout, outputs: dict[ModelTensor, tuple[Output, ...]]) -> None:
        self._layout = layout
        self._dense = dense_tensors(layout)
        weighed = [tensor for tensor in outputs if any(output.needs_importance for output in outputs[tensor])]
        importance_of = importances(layout, weighed)
        self._parts_by_source: dict[str, list[Piece]] = defaultdict(list)
        for tensor, its_outputs in outputs.items():
            data_free = tuple(output for output in its_outputs if not output.is_calibrated)
            if not data_free:
                continue
            for row, part in tensor.contents():
                piece = Piece(part, row, data_free, importance_of.get(tensor))
                self._parts_by_source[part.weight.stored.name].append(piece)

    def __iter__(self) -> Iterator[Chunk]:
        for _, of_one_shard in groupby(in_file_order(self._layout), attrgetter("file")):
            yield from map(Chunk, in_chunks(self._sized_steps(of_one_shard)))

    def _sized_steps(self, tensors: Iterable[Stored]) -> Iterator[tuple[Step, int]]:
        for stored in tensors:
            for step in self._steps(stored, self._dense.get(stored.name)):
                yield step, step.extent.span.nbytes

    def _steps(self, stored: Stored, dense: Dense | None) -> list[Step]:
        steps: list[Step] = []
        reached = stored.start
        for span, piece in self._pieces_in_order(stored):
            if span.start < reached:
                extent, pieces = steps.pop()
                span = extent.span._replace(stop=max(reached, span.stop))
                steps.append(Step(Extent(stored, span, dense), [*pieces, piece]))
            else:
                steps += _unused(stored, reached, span.start, dense)
                steps.append(Step(Extent(stored, span, dense), [piece]))
            reached = span.stop
        return steps + _unused(stored, reached, stored.span.stop, dense)

    def _pieces_in_order(self, stored: Stored) -> list[tuple[Span, Piece]]:
        pieces = []
        for part in self._parts_by_source.get(stored.name, ()):
            for row, slab in part.slab.pieces():
                pieces.append((slab.span, Piece(slab, part.row + row, part.outputs, part.importance)))
        return sorted(pieces, key=itemgetter(0))


def _unused(stored: Stored, start: int, stop: int, dense: Dense | None) -> list[Step]:
    if start == stop:
        return []
    return [Step(extent, []) for extent in extents_of(stored, Span(stored.file, start, stop), dense)]

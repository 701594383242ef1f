"""Cutting a job into chunks. Each reads a run of one shard, and writes its share of every build at fixed offsets.

Chunks are independent and can be run twice, which is all that threads, resuming and clusters need.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from ..documents import digest
from ..formats.safetensors import Span, Stored
from ..planning.layout import Layout
from ..planning.plan import Build
from ..planning.tensors import ModelTensor
from ..rounding.importance import importances
from ..rounding.methods import Copy, Quantize, Repack
from ..source.formulas import Formula
from ..source.slabs import Slab
from ..verifying.survey import Extent, extents_of, in_chunks, in_file_order
from ..verifying.zeros import Dense, dense_tensors
from .writer import Output

_SLABS_IN_A_PIECE = 4  # Python's time for a piece doesn't grow with its size, and no other thread can share it.
_SECTION_CHUNKS = 16
_LANES = 8


class Treatment:
    """What the builds make of one tensor. Builds that make the same of it share the work."""

    def __init__(self, outputs: Iterable[Output], importance: np.ndarray | None) -> None:
        self.importance = importance
        self.importance_crc = 0 if importance is None else zlib_ng.crc32(importance.data)
        self.roundings: dict[Quantize, list[Output]] = {}
        self.others: dict[Copy | Repack, list[Output]] = {}
        for output in outputs:
            if isinstance(output.action, Quantize):
                self.roundings.setdefault(output.action, []).append(output)
            else:
                self.others.setdefault(output.action, []).append(output)


class Piece(NamedTuple):
    """A slab, and what every build makes of it."""

    slab: Slab | Formula
    row: int  # Where in the model's tensor it starts.
    treatment: Treatment
    span: Span  # These two are the slab's, worked out once.
    side_spans: list[Span]


class _Part(NamedTuple):
    """One that has yet to be cut into pieces."""

    slab: Slab | Formula
    row: int
    treatment: Treatment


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

    @property
    def importance_crc(self) -> int:
        """Of the column weights that its rounding rests on. They come from norms, which may lie anywhere."""
        crcs = [piece.treatment.importance_crc for step in self.steps for piece in step.pieces]
        return zlib_ng.crc32(np.array(crcs, "<u4").data)

    def spans(self) -> Iterator[Span]:
        for step in self.steps:
            yield step.extent.span
            for piece in step.pieces:
                yield from piece.side_spans


def outputs_by_tensor(folders: dict[Build, Path]) -> dict[ModelTensor, tuple[Output, ...]]:
    outputs: dict[ModelTensor, tuple[Output, ...]] = defaultdict(tuple)
    for build, folder in folders.items():
        for entry in build.entries:
            outputs[entry.tensor] += (Output.of(build, entry, folder),)
    return dict(outputs)


class Chunks:
    """A job's chunks. Together they cover every byte of the source's tensors once.

    What is calibrated is only surveyed here.
    """

    def __init__(self, layout: Layout, outputs: dict[ModelTensor, tuple[Output, ...]]) -> None:
        self._layout = layout
        self._dense = dense_tensors(layout)
        weighed = [tensor for tensor in outputs if any(output.needs_importance for output in outputs[tensor])]
        importance_of = importances(layout, weighed)
        self._parts_by_source: dict[str, list[_Part]] = defaultdict(list)
        for tensor, its_outputs in outputs.items():
            data_free = tuple(output for output in its_outputs if not output.is_calibrated)
            if not data_free:
                continue
            treatment = Treatment(data_free, importance_of.get(tensor))
            for row, slab in tensor.contents():
                self._parts_by_source[slab.weight.stored.name].append(_Part(slab, row, treatment))

    def __iter__(self) -> Iterator[Chunk]:
        """A streamed source goes in order, to be hashed. A folder is taken up in several places at once.

        Writes to one file wait for each other, and chunks that lie far apart write to different shards.
        """
        sections = _sections(in_file_order(self._layout))
        count = _LANES if self._layout.source.store.folder else 1
        lanes = []
        for lane in range(count):
            its_sections = sections[len(sections) * lane // count : len(sections) * (lane + 1) // count]
            lanes.append(self._chunks_of(its_sections))
        for side_by_side in zip_longest(*lanes):
            yield from filter(None, side_by_side)

    def _chunks_of(self, sections: list[list[Stored]]) -> Iterator[Chunk]:
        for section in sections:
            yield from map(Chunk, in_chunks(self._sized_steps(section)))

    def _sized_steps(self, tensors: Iterable[Stored]) -> Iterator[tuple[Step, int]]:
        for stored in tensors:
            for step in self._steps(stored, self._dense.get(stored.name)):
                yield step, step.extent.span.nbytes

    def _steps(self, stored: Stored, dense: Dense | None) -> list[Step]:
        steps: list[Step] = []
        reached = stored.start
        for piece in self._pieces_in_order(stored):
            span = piece.span
            if span.start < reached:
                extent, pieces = steps.pop()
                span = extent.span._replace(stop=max(reached, span.stop))
                steps.append(Step(Extent(stored, span, dense), [*pieces, piece]))
            else:
                steps += _unused(stored, reached, span.start, dense)
                steps.append(Step(Extent(stored, span, dense), [piece]))
            reached = span.stop
        return steps + _unused(stored, reached, stored.span.stop, dense)

    def _pieces_in_order(self, stored: Stored) -> list[Piece]:
        pieces = []
        for part in self._parts_by_source.get(stored.name, ()):
            for row, slab in part.slab.pieces(_SLABS_IN_A_PIECE):
                pieces.append(Piece(slab, part.row + row, part.treatment, slab.span, slab.side_spans()))
        return sorted(pieces, key=attrgetter("span"))


def _sections(tensors: list[Stored]) -> list[list[Stored]]:
    """Runs of whole tensors of one shard. No chunk spans two, so a job has the same chunks in any order."""
    sections: list[list[Stored]] = []
    for _, of_one_shard in groupby(tensors, attrgetter("file")):
        sections += in_chunks((stored, stored.nbytes // _SECTION_CHUNKS) for stored in of_one_shard)
    return sections


def _unused(stored: Stored, start: int, stop: int, dense: Dense | None) -> list[Step]:
    if start == stop:
        return []
    return [Step(extent, []) for extent in extents_of(stored, Span(stored.file, start, stop), dense)]

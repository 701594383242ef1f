"""Units of work. Each reads a run of the source once and writes its share of every build, at fixed offsets.

Units are independent and can be run twice, which is all that threads, resuming and clusters need.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from ..formats import Packed, Width, narrow
from ..planning.layout import Tensor
from ..planning.plan import Build
from ..rounding import Gain, find_gain, float_values, importance, is_searched, round_slab
from ..source.headers import Stored
from ..source.slabs import Slab
from ..source.store import Store

UNIT_BYTES = 32 << 20

# By build, then tensor: a share of the tensor's CRC-32. Shares combine by XOR, in any order.
Checksums = dict[str, dict[str, int]]


class Output(NamedTuple):
    """Where one build keeps a tensor: one float tensor, or packed weights, scales and biases."""

    bits: int
    folder: Path
    width: Width | None
    stored: tuple[Stored, ...]


class Route(NamedTuple):
    outputs: tuple[Output, ...]
    gain: Gain | None
    add_one: bool


class Task(NamedTuple):
    route: Route
    row: int
    slab: Slab


class Writer:
    def __init__(self) -> None:
        self.checksums: Checksums = defaultdict(dict)
        self._descriptors: dict[tuple[Path, str], int] = {}

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def write_packed(self, output: Output, row: int, packed: Packed) -> None:
        self.write(output, row, [packed.weight, *(narrow(grid, output.stored[1].dtype) for grid in packed[1:])])

    def write(self, output: Output, row: int, arrays: Sequence[np.ndarray]) -> None:
        shares = self.checksums[str(output.bits)]
        for stored, array in zip(output.stored, arrays, strict=True):
            data = np.ascontiguousarray(array).view(np.uint8)
            start = row * data.shape[1]
            view = data.ravel().data
            after = stored.nbytes - start - len(view)
            shares[stored.name] = shares.get(stored.name, 0) ^ zlib_ng.crc32_combine(zlib_ng.crc32(view), 0, after)
            key = (output.folder, stored.file)
            if key not in self._descriptors:
                self._descriptors[key] = os.open(output.folder / stored.file, os.O_WRONLY)
            while view:
                written = os.pwrite(self._descriptors[key], view, stored.start + start)
                view, start = view[written:], start + written


def flush(path: Path) -> None:
    with path.open("r+b") as shard:
        os.fsync(shard.fileno())
        if hasattr(os, "posix_fadvise"):  # Not on macOS. Reusing these pages is quicker than finding new ones.
            os.posix_fadvise(shard.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_routes(folders: dict[Build, Path], search: bool) -> dict[Tensor, Route]:
    routes = {}
    for entries in zip(*(build.entries for build in folders)):
        tensor = entries[0].tensor
        outputs = tuple(
            Output(build.bits, folder, entry.width, build.stored(entry))
            for (build, folder), entry in zip(folders.items(), entries)
        )
        gain = find_gain(next(iter(folders)).layout, tensor) if search and entries[0].width else None
        routes[tensor] = Route(outputs, gain, tensor.add_one)
    return routes


def make_units(routes: dict[Tensor, Route], skip: Collection[Tensor] = ()) -> Iterator[list[Task]]:
    """Tasks in the order of the source's bytes, so that each unit is one long read."""
    parts = [
        Task(route, row, part)
        for tensor, route in routes.items()
        if tensor.size and tensor not in skip
        for row, part in tensor.placed_parts()
    ]
    unit: list[Task] = []
    filled, last = 0, None
    for route, first, part in sorted(parts, key=lambda task: task.slab.span):
        for row, slab in part.pieces():
            span = slab.span
            if filled >= UNIT_BYTES and span != last:  # Halves of a transposed expert share their bytes.
                yield unit
                unit, filled = [], 0
            unit.append(Task(route, first + row, slab))
            filled, last = filled + span.stop - span.start, span
    if unit:
        yield unit


def run_unit(store: Store, search: bool, unit: list[Task]) -> Checksums:
    # Remembers one slab and its scales, which a 2-bit build rounds apart from the searched ones.
    read = lru_cache(3)(store.prefetch(span for task in unit for span in task.slab.spans()))
    with Writer() as writer:
        for route, row, slab in unit:
            if route.outputs[0].width is None:
                floats = float_values(slab, read, route.outputs[0].stored[0].dtype, route.add_one)
                for output in route.outputs:
                    writer.write(output, row, [floats])
                continue
            for searching, group in groupby(route.outputs, lambda output: search and is_searched(output.bits)):
                outputs = list(group)
                widths = list(dict.fromkeys(output.width for output in outputs if output.width))
                weighting = importance(store, route.gain, slab.shape[1]) if searching else None
                rounded = dict[Width | None, Packed](zip(widths, round_slab(slab, read, widths, weighting)))
                for output in outputs:
                    writer.write_packed(output, row, rounded[output.width])
        return writer.checksums

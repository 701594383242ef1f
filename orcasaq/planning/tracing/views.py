"""Following a tensor's elements through reshapes, transposes, slices and joins, without having them.

A value is a list of runs. Each run is a strided walk over one source weight, and gives the value's next elements in
row-major order. So a reshape changes no run, and a join along the first axis only appends.
"""

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from ...formats.dtypes import FLOATS
from ...source.encodings.weight import Weight
from ...source.slabs import Slab
from .trace import Node, Untraceable


class Stride(NamedTuple):
    length: int
    step: int  # In elements of the weight.


Axis = list[Stride]  # Outermost first. An axis that a reshape has merged may need several.


class Run(NamedTuple):
    weight: Weight
    offset: int
    strides: tuple[Stride, ...]

    @classmethod
    def of(cls, weight: Weight, offset: int, axes: list[Axis]) -> Run:
        """With strides that continue each other made one."""
        strides: list[Stride] = []
        for axis in axes:
            for stride in axis:
                if strides and strides[-1].step == stride.length * stride.step:
                    strides[-1] = Stride(strides[-1].length * stride.length, stride.step)
                elif stride.length != 1:
                    strides.append(stride)
        return cls(weight, offset, tuple(strides))

    @property
    def size(self) -> int:
        return prod(stride.length for stride in self.strides)

    @property
    def is_whole_weight(self) -> bool:
        in_order = all(stride.step == 1 for stride in self.strides)
        return in_order and self.size == prod(self.weight.shape)

    def axes(self, inner_shape: tuple[int, ...]) -> list[Axis]:
        """Its strides, shared out among a first axis of whatever length fits, and axes of these lengths."""
        left = list(self.strides)
        axes: list[Axis] = []
        for length in reversed(inner_shape):
            axis: Axis = []
            while length > 1:
                if not left or (left[-1].length % length and length % left[-1].length):
                    raise Untraceable("a reshape cuts across a weight's rows")
                count, step = left.pop()
                taken = min(count, length)
                if count > taken:
                    left.append(Stride(count // taken, step * taken))
                axis.insert(0, Stride(taken, step))
                length //= taken
            axes.insert(0, axis)
        return [left, *axes]

    def sliced(self, inner_shape: tuple[int, ...], picks: list[range]) -> Run:
        """`picks` has a range for the first axis, and for each inner one."""
        offset = self.offset
        axes = []
        for axis, pick in zip(self.axes(inner_shape), picks):
            if len(pick) == prod(stride.length for stride in axis):
                axes.append(axis)
                continue
            inner = prod(stride.length for stride in axis[1:])
            if inner > 1 and (pick.step != 1 or pick.start % inner or len(pick) % inner):
                raise Untraceable("a slice cuts across reordered rows")
            offset += pick.start // inner * axis[0].step
            axes.append([Stride(len(pick) // inner, axis[0].step * pick.step), *axis[1:]])
        return Run.of(self.weight, offset, axes)


def follow(node: Node, weights: Mapping[str, Weight]) -> list[Run]:
    """Raises Untraceable for anything but moving elements about."""
    if node.op == "Input":
        return _whole(weights[node.argument])
    if not node.inputs:
        raise Untraceable(f"{node.op} makes values of its own")
    first = node.inputs[0]
    # The runtime casts again when it loads the build, where it needs to.
    is_float_cast = node.op == "AsType" and node.dtype in FLOATS and first.dtype in FLOATS
    if node.op == "Reshape" or is_float_cast:
        return follow(first, weights)
    if node.op == "Transpose":
        return _transpose(follow(first, weights), first.shape, node.argument)
    if node.op == "Slice":
        return _slice(follow(first, weights), first.shape, node)
    if node.op == "Concatenate":
        return _concatenate([(follow(each, weights), each.shape) for each in node.inputs], node.argument)
    raise Untraceable(f"{node.op} changes values")


def as_slabs(runs: list[Run], shape: tuple[int, ...]) -> list[Slab]:
    """Slabs whose rows are the value's, and that never cross from one of its matrices to the next."""
    columns = shape[-1] if shape else 1
    matrix_rows = shape[-2] if len(shape) > 2 else prod(shape)
    slabs = []
    row = 0
    for run in runs:
        rows = run.size // columns
        start = 0
        while start < rows:
            length = min(rows - start, matrix_rows - (row + start) % matrix_rows)
            part = run if length == rows else run.sliced((columns,), [range(start, start + length), range(columns)])
            slabs.append(_slab(part, columns))
            start += length
        if run.size % columns:
            raise Untraceable("a row is made of several weights")
        row += rows
    return slabs


def _whole(weight: Weight) -> list[Run]:
    size = prod(weight.shape)
    if not weight.row_order:
        return [Run.of(weight, 0, [[Stride(size, 1)]])]
    width = weight.shape[-1]
    return [Run.of(weight, rows.start * width, [[Stride(len(rows) * width, 1)]]) for rows in weight.row_order]


def _transpose(runs: list[Run], shape: tuple[int, ...], order: list[int]) -> list[Run]:
    if len(runs) > 1 and order[0] != 0:
        raise Untraceable("a transpose interleaves several weights")
    turned = []
    for run in runs:
        axes = run.axes(shape[1:])
        turned.append(Run.of(run.weight, run.offset, [axes[number] for number in order]))
    return turned


def _slice(runs: list[Run], shape: tuple[int, ...], node: Node) -> list[Run]:
    starts, steps = node.argument
    if min(steps, default=1) < 1:
        raise Untraceable("a slice runs backward")
    picks = [range(start, start + length * step, step) for start, length, step in zip(starts, node.shape, steps)]
    return _pick(runs, shape, picks)


def _pick(runs: list[Run], shape: tuple[int, ...], picks: list[range]) -> list[Run]:
    picked = []
    for run, held in _with_first_axis(runs, shape):
        first = max(0, -((picks[0].start - held.start) // picks[0].step))
        wanted = range(picks[0].start + first * picks[0].step, min(picks[0].stop, held.stop), picks[0].step)
        if wanted:
            local = range(wanted.start - held.start, wanted.stop - held.start, wanted.step)
            picked.append(run.sliced(shape[1:], [local, *picks[1:]]))
    return picked


def _with_first_axis(runs: list[Run], shape: tuple[int, ...]) -> Iterator[tuple[Run, range]]:
    """Each run, with the positions along the value's first axis that it gives."""
    inner = prod(shape[1:])
    position = 0
    for run in runs:
        if not inner or run.size % inner:
            raise Untraceable("a slice cuts across joined weights")
        yield run, range(position, position + run.size // inner)
        position += run.size // inner


def _concatenate(values: list[tuple[list[Run], tuple[int, ...]]], axis: int) -> list[Run]:
    joined: list[Run] = []
    if axis == 0:
        for runs, _ in values:
            joined += runs
        return joined
    first_shape = values[0][1]
    if axis == len(first_shape) - 1:
        raise Untraceable("a row is made of several weights")
    for position in range(first_shape[0]):
        inner_values = []
        for runs, shape in values:
            picks = [range(position, position + 1), *map(range, shape[1:])]
            inner_values.append((_pick(runs, shape, picks), shape[1:]))
        joined += _concatenate(inner_values, axis - 1)
    return joined


def _slab(run: Run, columns: int) -> Slab:
    width = run.weight.shape[-1] if run.weight.shape else 1
    row_axis, column_axis = run.axes((columns,))
    if len(column_axis) > 1:
        raise Untraceable("a row's elements are reordered")
    column_step = column_axis[0].step if column_axis else 1
    first_row, first_column = divmod(run.offset, width)
    if column_step % width == 0 and width > 1 and len(row_axis) <= 1:
        source_rows = _range(first_row, Stride(columns, column_step // width))
        slab = Slab(run.weight, source_rows, _range(first_column, *row_axis), transposed=True)
    elif all(stride.step % width == 0 for stride in row_axis):
        in_rows = [Stride(stride.length, stride.step // width) for stride in row_axis]
        slab = Slab(run.weight, _positions(first_row, in_rows), _range(first_column, *column_axis))
    else:
        raise Untraceable("its rows aren't rows or columns of a weight")
    height = run.weight.shape[-2] if run.weight.scales else prod(run.weight.shape)
    if slab.columns[-1] >= width or slab.covered[0] // height != slab.covered[-1] // height:
        raise Untraceable("its rows cross those of a weight")
    return slab


def _range(start: int, stride: Stride | None = None) -> range:
    stride = stride or Stride(1, 1)
    return range(start, start + stride.length * stride.step, stride.step)


def _positions(start: int, axis: Axis) -> range | tuple[int, ...]:
    if len(axis) <= 1:
        return _range(start, *axis)
    positions = np.array(start)
    for stride in axis:
        positions = np.add.outer(positions, np.arange(stride.length) * stride.step)
    return tuple(positions.ravel().tolist())

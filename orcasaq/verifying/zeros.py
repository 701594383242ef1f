"""Telling the zeros of an unfinished download from those that a sound model has.

A download that preallocates its files leaves holes, and a hole knows nothing of the model: it starts and ends in the
middle of a row, and swallows whatever lies between. Sound zeros follow the model's structure. They are whole rows of
padding, pruned neurons, biases, a dead expert, or a block that was added with a silent output.
"""

from collections import defaultdict
from enum import Enum, auto
from math import prod

import numpy as np

from ..errors import OrcaError
from ..formats.runs import runs_of
from ..formats.safetensors import Stored
from ..planning.families.family import matches
from ..planning.layout import Layout
from ..planning.tensors import ModelTensor

_SHORTEST_TEAR = 16  # Elements. Chance doesn't put this many zeros together in a dense row.
_SMALLEST_HOLE = 4096  # Bytes: one block of a file system.
_DENSE = 7 / 8
_MOST_PADDING_ROWS = 4096
_MOST_DEAD_AT_THE_END = 6  # Matrices: two experts' worth.
_TORN = "has a run of zeros that starts or ends in the middle of a row"
_ATTENTION_INPUTS = (
    "q_proj",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "q_a_proj",
    "q_b_proj",
    "kv_a_proj_with_mqa",
    "kv_b_proj",
)


class Dense(Enum):
    """The kinds of source tensor in which zeros are looked for."""

    MATRIX = auto()
    NORM = auto()


def dense_tensors(layout: Layout) -> dict[str, Dense]:
    """By name in the release."""
    kinds = {}
    for tensor in layout.tensors:
        if tensor.is_matrix:
            kind = Dense.MATRIX
        elif _is_norm(tensor):
            kind = Dense.NORM
        else:
            continue
        for name in tensor.sources:
            if not matches(layout.family.allow_zeros, name):
                kinds[layout.weights[name].stored.name] = kind
    return kinds


def count_zero_rows(stored: Stored, kind: Dense, data: bytes | memoryview) -> int:
    """In some whole rows of a tensor. Raises if a run of zeros starts or ends within a row."""
    rows = np.frombuffer(data, f"u{stored.row_bytes // stored.shape[-1]}").reshape(-1, stored.shape[-1])
    if stored.row_bytes > _SMALLEST_HOLE / 2 and _has_short_hole(rows):
        raise _damage(stored, _TORN)
    if rows[-1, -1] and np.count_nonzero(rows[:, 0]) == len(rows):
        return 0
    # Only a row that has a zero at one end can be empty or torn.
    suspects = np.flatnonzero((rows[:, 0] == 0) | (rows[:, -1] == 0))
    is_empty = np.zeros(len(rows), bool)
    is_empty[suspects] = ~rows[suspects].any(axis=1)
    if kind is Dense.NORM:
        is_torn = not is_empty[0] and max(_trailing_zeros(rows[0]), _trailing_zeros(rows[0, ::-1])) >= _SHORTEST_TEAR
    else:
        is_torn = _has_torn_end(rows, is_empty) or _has_torn_end(rows[::-1, ::-1], is_empty[::-1])
    if is_torn:
        raise _damage(stored, _TORN)
    return int(is_empty.sum())


def refuse_unlikely_zeros(layout: Layout, zero_rows: dict[str, int]) -> None:
    """Judge the counts for a whole source, by name. They show the holes that happen to begin with a row."""
    if not zero_rows:
        return
    for tensor in layout.tensors:
        sources = [layout.weights[name].stored for name in tensor.sources]
        zeros = sum(zero_rows.get(stored.name, 0) for stored in sources)
        rows = sum(map(_row_count, sources))
        if zeros > _most_zero_rows(layout, tensor, rows):
            worst = max(sources, key=lambda stored: zero_rows.get(stored.name, 0))
            raise _damage(worst, f"is zero in {zeros / rows:.0%} of the rows of {tensor.path}")
    _refuse_zero_tails(layout, zero_rows)


def _has_short_hole(rows: np.ndarray) -> bool:
    """In wide rows, a hole may leave no row empty. It is told from sound zeros by being dense on all four sides."""
    flat = rows.ravel()
    words = np.frombuffer(flat, np.uint64, count=flat.nbytes // 8)
    if words[:: _SMALLEST_HOLE // 16].all():
        return False
    width = rows.shape[1]
    edges = runs_of(flat == 0)
    is_long = (edges[:, 1] - edges[:, 0]) * flat.itemsize >= _SMALLEST_HOLE
    for start, stop in edges[is_long]:
        if start % width == 0 and stop % width == 0:
            continue
        length = min(stop - start, width)
        before = flat[max(0, start - _SHORTEST_TEAR) : start]
        after = flat[stop : stop + _SHORTEST_TEAR]
        above = flat[max(0, start - width) : max(0, start - width + length)]
        below = flat[stop + width - length : stop + width]
        sides = (before, after, above, below)
        if (above.size or below.size) and all(np.count_nonzero(side) >= side.size * 3 / 4 for side in sides):
            return True
    return False


def _has_torn_end(rows: np.ndarray, is_empty: np.ndarray) -> bool:
    """Whether a row turns to zeros on its way into an empty one, or off the end, where the row above it doesn't."""
    next_is_empty = np.append(is_empty[1:], True)
    for row in np.flatnonzero(next_is_empty & ~is_empty & (rows[:, -1] == 0)):
        length = _trailing_zeros(rows[row])
        # In few bits, one outlier can turn the rest of its row to zeros.
        is_sparse = np.count_nonzero(rows[row]) < (rows.shape[1] - length) / 2
        if length < _SHORTEST_TEAR or is_sparse:
            continue
        if row == 0 and len(rows) > 1:
            return True
        if row and np.count_nonzero(rows[row - 1, -length:]) >= _DENSE * length:
            return True
    return False


def _trailing_zeros(row: np.ndarray) -> int:
    return len(row) - 1 - int(np.flatnonzero(row)[-1])


def _most_zero_rows(layout: Layout, tensor: ModelTensor, rows: int) -> float:
    if tensor.role == "routed":
        return rows / 2
    if tensor.role in ("embedding", "head") and rows == layout.source.setting("vocab_size"):
        return max(rows / 8, min(_MOST_PADDING_ROWS, rows / 2))
    # Only a family with rules says how norms are stored. Elsewhere they may hold gain - 1, and the runtime adds the 1.
    holds_gains = _is_norm(tensor) and layout.family.has_rules and not layout.is_zero_centered(tensor.sources[0])
    feeds_attention = tensor.role == "attention" and tensor.leaf in _ATTENTION_INPUTS
    feeds_mlp = tensor.role == "dense" and tensor.projection != "down"
    return rows - 1 if holds_gains or feeds_attention or feeds_mlp else rows


def _refuse_zero_tails(layout: Layout, zero_rows: dict[str, int]) -> None:
    matrices_by_file = defaultdict(list)
    kinds = dense_tensors(layout)
    for weight in layout.weights.values():
        if kinds.get(weight.stored.name) is Dense.MATRIX:
            matrices_by_file[weight.stored.file].append(weight.stored)
    for matrices in matrices_by_file.values():
        matrices.sort(key=lambda stored: stored.start)
        last = matrices[-_MOST_DEAD_AT_THE_END - 1 :]
        if len(last) > _MOST_DEAD_AT_THE_END and all(zero_rows.get(each.name) == _row_count(each) for each in last):
            raise _damage(last[0], "is all zeros, and so is every matrix after it")


def _is_norm(tensor: ModelTensor) -> bool:
    return len(tensor.shape) == 1 and tensor.name.endswith("norm.weight") and tensor.role != "vision"


def _row_count(stored: Stored) -> int:
    return prod(stored.shape[:-1])


def _damage(stored: Stored, finding: str) -> OrcaError:
    return OrcaError(
        f"{stored} {finding}, as after an unfinished download. Download {stored.file} again. "
        "If the model is meant to be so, name the tensor under allow_zeros in a family file (--family)"
    )

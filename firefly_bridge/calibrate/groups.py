"""The host's part of error feedback: the kernel rounds each group of columns, and the results are kept for a build."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from orcasaq.formats.quant import Packed
from orcasaq.rounding.kernels.feedback import Metric, Room, round_bands
from orcasaq.rounding.kernels.lanes import LANES
from orcasaq.rounding.kernels.matrices import aligned, as_16_bits, dropped_bits
from orcasaq.rounding.methods import Quantize
from orcasaq.threads import default_threads

_BANDS_WORTH_A_THREAD = 16


class GroupRounder:
    """For a stack of matrices with whole bands of rows. Groups are numbered in the order in which they are rounded."""

    def __init__(self, factors: np.ndarray, order: np.ndarray, rows: int, action: Quantize) -> None:
        """`factors` is [groups, matrices, size, size], lower triangular, and `order` is [matrices, columns]."""
        groups, matrices, size, _ = factors.shape
        self._action = action
        self._pool = ThreadPoolExecutor(default_threads())  # Its threads end when it is let go of.
        diagonals = factors.diagonal(axis1=2, axis2=3)
        spread = factors.swapaxes(2, 3) / diagonals[:, :, None]
        importance = np.square(diagonals / diagonals.max(2, keepdims=True))
        stored_groups, places = np.divmod(order.reshape(matrices, groups, size).swapaxes(0, 1), size)
        self._metrics = [np.ascontiguousarray(each) for each in (spread, importance, spread.sum(2), places)]
        self._turn_of_group = stored_groups[:, :, 0].argsort(0).T  # [matrices, groups]
        self._words = np.empty((groups, matrices, action.quant.words(size), rows), np.uint32)
        self._grids = np.empty((groups, matrices, 2, rows), np.float32)

    def round(self, group: int, targets: np.ndarray) -> None:
        """`targets` is [matrices, size, rows], and is overwritten with the rounded values."""
        matrices, size, rows = targets.shape
        metrics = Metric(*(each[group] for each in self._metrics))
        bits = self._action.quant.bits
        dropped = dropped_bits(self._action.dtype)
        bands = matrices * rows // LANES
        threads = max(1, min(default_threads(), bands // _BANDS_WORTH_A_THREAD))

        def round_share(thread: int) -> None:
            *floats, spare = aligned((len(Room._fields), size * LANES), np.float32)
            room = Room._make([*floats, spare.view(np.uint32)])
            first = bands * thread // threads
            end = bands * (thread + 1) // threads
            round_bands(targets, metrics, bits, dropped, first, end, room, self._words[group], self._grids[group])

        list(self._pool.map(round_share, range(threads)))

    def packed(self, rows: int) -> Packed:
        """The first `rows` of each matrix, one matrix after another."""
        grids = as_16_bits(self._grids, self._action.dtype)
        fields = (self._words, grids[:, :, :1], grids[:, :, 1:])
        return Packed(*(self._as_stored(field[..., :rows]) for field in fields))

    def _as_stored(self, field: np.ndarray) -> np.ndarray:
        _, matrices, _, rows = field.shape
        in_order = field[self._turn_of_group, np.arange(matrices)[:, None]]  # [matrices, groups, values, rows]
        return np.ascontiguousarray(in_order.transpose(0, 3, 1, 2)).reshape(matrices * rows, -1)

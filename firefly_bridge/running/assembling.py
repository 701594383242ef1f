"""From encoded pieces to the values of a site, in the shapes that transformers wants."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orcasaq.source.slabs import Slab

from .decoding import Decode, Decoder, Piece
from .modules import Loaded
from .sites import Site

Weights = Callable[[], list[Loaded]]  # They wait on the device, encoded. Calling it decodes them.


class Placed(NamedTuple):
    """A piece, and the slab of the release that it stands for."""

    slab: Slab
    piece: Piece


def send_stack(site: Site, placed: Sequence[Placed], decoder: Decoder) -> Weights:
    """Whole experts, in order."""
    decode = decoder.send([each.piece for each in placed])
    return lambda: [Loaded(decode().view(-1, *site.tensor.shape[-2:]))]


def send_matrix(placed: Sequence[Placed], decoder: Decoder) -> Decode:
    """All of one weight. transformers wants the release's own shape, so each slab goes back to where it was cut."""
    weight = placed[0].slab.weight
    runs = []
    for _, group in groupby(placed, key=lambda each: _placing(each.slab)):
        alike = list(group)
        runs.append(([each.slab for each in alike], decoder.send([each.piece for each in alike])))
    return partial(_put_together, weight.shape, runs)


def as_weights(site: Site, tensors: Sequence[Decode]) -> Weights:
    """From one value for each of a site's tensors, one for each of its targets."""

    def weights() -> list[Loaded]:
        values = [decode().to(site.dtype) for decode in tensors]
        if site.conversion:
            values = list(site.conversion.apply(values).values())
        return [Loaded(value) for value in values]

    return weights


def _placing(slab: Slab) -> tuple[range, int]:
    return slab.columns, len(slab.rows) if slab.transposed else 0


def _put_together(shape: tuple[int, ...], runs: list[tuple[list[Slab], Decode]]) -> Tensor:
    whole = None
    for slabs, decode in runs:
        values = decode()
        first = slabs[0]
        if first.transposed:
            values = values.unflatten(0, (len(slabs), -1)).mT.flatten(0, 1)
        rows = np.concatenate([np.asarray(slab.rows) for slab in slabs])
        if len(runs) == 1 and np.array_equal(rows, np.arange(len(rows))):
            return values.reshape(shape)
        if whole is None:
            whole = values.new_zeros(shape)
        columns = slice(first.columns.start, first.columns.stop, first.columns.step)
        whole.view(-1, shape[-1])[torch.from_numpy(rows).to(values.device), columns] = values
    assert whole is not None
    return whole

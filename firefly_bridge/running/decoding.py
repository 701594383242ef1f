"""Weights travel to the device still encoded, and are decoded there just before they are used."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, groupby
from math import prod
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from orcasaq.errors import OrcaError
from orcasaq.formats.dtypes import NotFinite
from orcasaq.formats.encoded import Encoded, values_by_byte
from orcasaq.formats.quant import Affine
from orcasaq.rounding.kernels import matrices
from orcasaq.threads import default_threads, map_in_order

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_CODES_AT_ONCE = 8  # At any width, this many fill whole bytes.


class Piece(NamedTuple):
    """Some rows of a matrix, as a release or a build stores them."""

    codes: Encoded | Affine
    origin: str  # For messages.
    precision: str = "F32"  # Loaders round FP8 values to the model's 16-bit type.
    transposed: bool = False  # Whether the rows that are wanted are the codes' columns.

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.codes.shape
        return (columns, rows) if self.transposed else (rows, columns)


Decode = Callable[[], Tensor]  # Gives [rows, columns], with each piece's rows after those of the one before.


class Decoder(Protocol):
    def send(self, pieces: Sequence[Piece]) -> Decode:
        """Puts them on the device. They all have as many columns."""


def decoder_for(device: torch.device, dtype: torch.dtype, most_weights: int) -> Decoder:
    """On a CPU, the converter's kernel is several times as fast as torch's passes over memory."""
    return KernelDecoder(dtype) if device.type == "cpu" else TorchDecoder(device, dtype, most_weights)


class KernelDecoder:
    """For the CPU, where there is nothing to send."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def send(self, pieces: Sequence[Piece]) -> Decode:
        return partial(self._decode, pieces)

    def _decode(self, pieces: Sequence[Piece]) -> Tensor:
        edges = [0, *accumulate(piece.shape[0] for piece in pieces)]
        values = matrices.aligned((edges[-1], pieces[0].shape[1]), np.float32)  # numpy asks for huge pages.

        def fill(number: int) -> None:
            _decode_on_host(pieces[number], values[edges[number] : edges[number + 1]])

        if len(pieces) == 1:  # As most tensors are. It isn't worth starting a thread.
            fill(0)
        else:
            list(map_in_order(fill, range(len(pieces)), default_threads()))
        return torch.from_numpy(values).to(self._dtype)


def _decode_on_host(piece: Piece, out: np.ndarray) -> None:
    if isinstance(piece.codes, Affine):
        matrices.dequantize(*piece.codes, out=out)
        return
    try:
        if piece.transposed:
            out[:] = matrices.decode(piece.codes, piece.precision).T
        else:
            matrices.decode(piece.codes, piece.precision, out=out)
    except NotFinite as error:
        raise OrcaError(f"{piece.origin} holds {error}") from None


class TorchDecoder:
    """For any device. Pieces that are alike go as one, so its calls don't grow with their number."""

    def __init__(self, device: torch.device, dtype: torch.dtype, most_weights: int) -> None:
        self._device = device
        self._dtype = dtype
        self._most_weights = most_weights
        self._table = cache(lambda code_type: self.to_device(values_by_byte(code_type)))

    def to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":  # From pinned memory, the copy doesn't hold up the thread.
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)

    def send(self, pieces: Sequence[Piece]) -> Decode:
        if self._device.type == "mps":  # It isn't safe to use from the loader's threads.
            return lambda: self._send_now(pieces)()
        return self._send_now(pieces)

    def _send_now(self, pieces: Sequence[Piece]) -> Decode:
        runs = [(self._send_run(run), run[0].origin) for run in self._runs(pieces)]
        shape = (sum(piece.shape[0] for piece in pieces), pieces[0].shape[1])
        return partial(self._decode, runs, shape)

    def _runs(self, pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
        for _, group in groupby(pieces, key=_kind):
            alike = list(group)
            count = max(1, self._most_weights // prod(alike[0].shape))
            for start in range(0, len(alike), count):
                yield alike[start : start + count]

    def _send_run(self, run: list[Piece]) -> Decode:
        first = run[0]
        if isinstance(first.codes, Affine):
            fields = zip(*(piece.codes.packed for piece in run if isinstance(piece.codes, Affine)))
            words, scales, biases = map(np.concatenate, fields)
            sent = [self.to_device(array) for array in (words.view(np.uint8), scales, biases)]
            return partial(_dequantize, first.codes.quant.bits, *sent)
        encoded = [piece.codes for piece in run if isinstance(piece.codes, Encoded)]
        codes = np.concatenate([np.ascontiguousarray(each.codes).view(np.uint8) for each in encoded])
        scales = np.concatenate([each.scales.T for each in encoded])
        sent = [self.to_device(array) for array in (codes, scales, first.codes.blocks.astype(np.int32))]
        height = len(first.codes.codes) if first.transposed else None
        return partial(self._scale, first.codes.dtype, first.precision, height, *sent)

    def _scale(
        self, code_type: str, precision: str, height: int | None, codes: Tensor, scales: Tensor, blocks: Tensor
    ) -> Tensor:
        """With a `height`, each matrix of so many rows is transposed."""
        if code_type in _FLOATS:
            values = codes.view(_FLOATS[code_type]).float()
        else:
            values = torch.nn.functional.embedding(codes.int(), self._table(code_type)).flatten(1)
        values = values * scales.index_select(1, blocks)
        values = values.to(_FLOATS[precision])
        return values.unflatten(0, (-1, height)).mT.flatten(0, 1) if height else values

    def _decode(self, runs: list[tuple[Decode, str]], shape: tuple[int, int]) -> Tensor:
        values = torch.empty(shape, dtype=self._dtype, device=self._device)
        row = 0
        for decode, origin in runs:
            part = decode()
            if not part.isfinite().all():
                raise OrcaError(f"{origin}, or a tensor that follows it, holds NaN or infinite values")
            values[row : row + len(part)] = part
            row += len(part)
        return values


def _kind(piece: Piece) -> Hashable:
    if isinstance(piece.codes, Affine):
        return piece.codes.quant
    height = len(piece.codes.codes) if piece.transposed else None
    return piece.codes.dtype, len(piece.codes.scales), piece.codes.blocks.tobytes(), piece.precision, height


def _dequantize(bits: int, packed_bytes: Tensor, scales: Tensor, biases: Tensor) -> Tensor:
    """A row is one run of bits, lowest first. Each code lies within two neighbouring bytes."""
    rows, groups = scales.shape
    runs = packed_bytes.view(rows, -1, bits).short()  # [rows, runs of eight codes, bytes]
    first_bits = torch.arange(_CODES_AT_ONCE, device=runs.device) * bits
    first_bytes = first_bits // 8
    second_bytes = (first_bytes + 1).clamp(max=bits - 1)
    pairs = runs.index_select(2, first_bytes) | (runs.index_select(2, second_bytes) << 8)
    codes = (pairs >> (first_bits % 8).short()) & (2**bits - 1)
    values = torch.addcmul(biases[..., None], codes.view(rows, groups, -1).float(), scales[..., None])
    return values.flatten(1)

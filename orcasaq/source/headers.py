"""Safetensors headers. The reference library hides byte offsets, which streaming needs."""

import json
from collections.abc import Iterable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..documents import parse_json
from ..errors import OrcaError
from ..formats import DTYPES
from .store import Read, Span, Store

MAX_HEADER_BYTES = 100_000_000


class Stored(NamedTuple):
    """A tensor in a file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def span(self) -> Span:
        return Span(self.file, self.start, self.start + self.nbytes)

    def elements(self, start: int, stop: int) -> Span:
        size = DTYPES[self.dtype].itemsize
        return Span(self.file, self.start + start * size, self.start + stop * size)

    def array(self, read: Read, span: Span | None = None) -> np.ndarray:
        return np.frombuffer(read(span or self.span), DTYPES[self.dtype])

    def __str__(self) -> str:
        return f"{self.file}: {self.name}"


def read_header(store: Store, file: str) -> list[Stored]:
    size = store.size(file)
    if size < 8:
        raise OrcaError(f"{file} is truncated: it has {size} bytes")
    opening = store.read(Span(file, 0, 8))
    if opening == b"version ":
        raise OrcaError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
    length = int.from_bytes(opening, "little")
    if not 0 < length <= MAX_HEADER_BYTES:
        raise OrcaError(f"{file} is not a safetensors file, or its header is over {MAX_HEADER_BYTES:,} bytes")
    if 8 + length > size:
        raise OrcaError(f"{file} is truncated inside its header")
    header = parse_json(store.read(Span(file, 8, 8 + length)), f"the header of {file}")
    header.pop("__metadata__", None)
    entries = sorted((_entry(name, entry, file, 8 + length) for name, entry in header.items()), key=_position)
    end = 8 + length
    for tensor, stop in entries:
        if tensor.start != end:
            raise OrcaError(f"{tensor} overlaps another tensor or follows a gap")
        if stop > size:
            raise OrcaError(f"{tensor} is cut short: the file is truncated at {size:,} bytes")
        end = stop
    return [tensor for tensor, _ in entries]


def _position(entry: tuple[Stored, int]) -> tuple[int, int]:
    return entry[0].start, entry[1]


def _entry(name: str, entry: Any, file: str, base: int) -> tuple[Stored, int]:
    try:
        dtype, shape, (start, stop) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        if len(shape) > 32 or any(type(n) is not int or not 0 <= n < 1 << 63 for n in (*shape, start, stop)):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise OrcaError(f"{file}: {name} has a malformed header entry") from None
    tensor = Stored(name, dtype, shape, file, base + start)
    if dtype not in DTYPES:
        kind = " (FP4)" if dtype.startswith("F4") else ""
        raise OrcaError(f"{tensor} has the unsupported dtype {dtype}{kind}")
    if tensor.nbytes != stop - start:
        raise OrcaError(f"{tensor} holds {stop - start:,} bytes, which doesn't fit {dtype} {list(shape)}")
    return tensor, base + stop


def lay_out(file: str, tensors: Iterable[tuple[str, str, tuple[int, ...]]]) -> tuple[bytes, list[Stored]]:
    """A header for these (name, dtype, shape) tensors, and where each then lies."""
    header: dict[str, Any] = {"__metadata__": {"format": "mlx"}}
    placed, end = [], 0
    # Wide types go first, so that every tensor is aligned.
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -DTYPES[tensor[1]].itemsize):
        placed.append(Stored(name, dtype, shape, file, end))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + placed[-1].nbytes]}
        end += placed[-1].nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    opening = len(text).to_bytes(8, "little") + text
    return opening, [tensor._replace(start=tensor.start + len(opening)) for tensor in placed]

"""Where tensors lie in a safetensors file. The reference library hides byte offsets, which streaming needs."""

import json
from collections.abc import Callable, Iterable
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .dtypes import DTYPES

LENGTH_BYTES = 8  # A file opens with the length of its JSON header.


class Span(NamedTuple):
    """A range of a file's bytes."""

    file: str
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def cut(self, size: int) -> list[Span]:
        starts = range(self.start, self.stop, size)
        return [Span(self.file, start, min(start + size, self.stop)) for start in starts]


Read = Callable[[Span], bytes | memoryview]


class TensorSpec(NamedTuple):
    """A tensor that has no place in a file yet."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * DTYPES[self.dtype].itemsize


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

    @property
    def row_bytes(self) -> int:
        """A row runs along the last axis. All other axes count rows."""
        columns = self.shape[-1] if self.shape else 1
        return columns * DTYPES[self.dtype].itemsize

    def rows(self, start: int, stop: int) -> Span:
        row_bytes = self.row_bytes
        return Span(self.file, self.start + start * row_bytes, self.start + stop * row_bytes)

    def elements(self, start: int, stop: int) -> Span:
        size = DTYPES[self.dtype].itemsize
        return Span(self.file, self.start + start * size, self.start + stop * size)

    def array(self, read: Read, span: Span | None = None) -> np.ndarray:
        """All of it, or the part in `span`, flat."""
        return np.frombuffer(read(span or self.span), DTYPES[self.dtype])

    def __str__(self) -> str:
        return f"{self.file}: {self.name}"


class Shard(NamedTuple):
    """A safetensors file that is yet to be written."""

    file: str
    header: bytes
    tensors: list[Stored]

    @classmethod
    def lay_out(cls, file: str, specs: Iterable[TensorSpec], tag: str = "pt") -> Shard:
        entries: dict[str, Any] = {"__metadata__": {"format": tag}}
        tensors = []
        end = 0
        # Wide types go first, so that every tensor is aligned.
        for spec in sorted(specs, key=lambda spec: -DTYPES[spec.dtype].itemsize):
            tensor = Stored(*spec, file, end)
            end += tensor.nbytes
            entries[spec.name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [tensor.start, end]}
            tensors.append(tensor)
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        header = len(text).to_bytes(LENGTH_BYTES, "little") + text
        return cls(file, header, [tensor._replace(start=len(header) + tensor.start) for tensor in tensors])

    @property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors)

    def create(self, folder: Path) -> None:
        """The header, then room for the tensors. Whatever an earlier run wrote there stays."""
        path = folder / self.file
        path.touch()
        with path.open("r+b") as file:
            file.write(self.header)
            file.truncate(self.size)

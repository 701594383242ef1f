"""Reading a safetensors header, and refusing a file that doesn't agree with it."""

import re
from typing import Any

from ..documents import parse_json
from ..errors import OrcaError
from ..formats.dtypes import DTYPES
from ..formats.safetensors import LENGTH_BYTES, Span, Stored
from .store import LFS_POINTER, Store, refuse_lfs_pointer

MAX_HEADER_BYTES = 100_000_000
MAX_NAME_LENGTH = 1000
_MAX_AXES = 32
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


def read_header(store: Store, file: str) -> list[Stored]:
    """The file's tensors, in the order of their bytes."""
    size = store.size(file)
    data_start = LENGTH_BYTES + _header_length(store, file, size)
    text = store.read(Span(file, LENGTH_BYTES, data_start))
    entries = parse_json(text, f"the header of {file}", check_depth=False)
    entries.pop("__metadata__", None)
    tensors = [_parse_entry(name, entry, file, data_start) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.start, tensor.nbytes))
    end = data_start
    for tensor in tensors:
        if tensor.start != end:
            raise OrcaError(f"{tensor} overlaps another tensor or follows a gap")
        end += tensor.nbytes
        if end > size:
            raise OrcaError(f"{tensor} is cut short: the file is truncated at {size:,} bytes")
    return tensors


def _header_length(store: Store, file: str, size: int) -> int:
    if size < LENGTH_BYTES:
        raise OrcaError(f"{file} is truncated: it has {size} bytes")
    opening = store.read(Span(file, 0, LENGTH_BYTES))
    length = int.from_bytes(opening, "little")
    if not 0 < length <= MAX_HEADER_BYTES:
        refuse_lfs_pointer(file, store.read(Span(file, 0, min(size, len(LFS_POINTER)))))
        raise OrcaError(f"{file} is not a safetensors file, or its header is over {MAX_HEADER_BYTES:,} bytes")
    if LENGTH_BYTES + length > size:
        raise OrcaError(f"{file} is truncated inside its header")
    return length


def _parse_entry(name: str, entry: Any, file: str, data_start: int) -> Stored:
    if len(name) > MAX_NAME_LENGTH or _HALF_A_CHARACTER.search(name):
        raise OrcaError(f"{file}: the name {name[:100]} is not text, or is over {MAX_NAME_LENGTH:,} characters")
    try:
        dtype = entry["dtype"]
        shape = tuple(entry["shape"])
        start, stop = entry["data_offsets"]
        if not isinstance(dtype, str) or len(shape) > _MAX_AXES or not all(map(_is_count, (*shape, start, stop))):
            raise ValueError
    except KeyError, TypeError, ValueError:
        raise OrcaError(f"{file}: {name} has a malformed header entry") from None
    tensor = Stored(name, dtype, shape, file, data_start + start)
    if dtype not in DTYPES:
        kind = " (FP4)" if dtype.startswith("F4") else ""
        raise OrcaError(f"{tensor} has the unsupported dtype {dtype}{kind}")
    if tensor.nbytes != stop - start:
        raise OrcaError(f"{tensor} holds {stop - start:,} bytes, which doesn't fit {dtype} {list(shape)}")
    return tensor


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63

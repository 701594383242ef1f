"""Converting one chunk. This runs on a thread, or on a worker of a cluster."""

from collections.abc import Iterator
from typing import NamedTuple

from zlib_ng import zlib_ng

from ..formats.safetensors import Read, Span
from ..rounding.methods import Copy, Quantize
from ..rounding.slabs import copy_slab, quantize_slab
from ..source.store import Store
from ..verifying.survey import Survey
from .chunks import Chunk, Piece
from .journal import Receipt
from .writer import Writer, flush


class _Loaded(NamedTuple):
    piece: Piece
    read: Read  # Serves the piece's bytes from memory.
    extent_crc: int


class _Inputs:
    """Reads a chunk, a step at a time. It surveys the source, and keeps a checksum of all that the outputs rest on."""

    def __init__(self, store: Store, chunk: Chunk) -> None:
        self.survey = Survey()
        self.crc = 0
        self._chunk = chunk
        self._read = store.prefetch(chunk.spans())

    def __iter__(self) -> Iterator[_Loaded]:
        for extent, pieces in self._chunk.steps:
            held: dict[Span, bytes | memoryview] = {extent.span: self._read(extent.span)}
            extent_crc = self.survey.add(extent, held[extent.span])
            self.crc = zlib_ng.crc32(extent_crc.to_bytes(4), self.crc)
            for piece in pieces:
                for span in piece.slab.scale_spans():
                    held[span] = self._read(span)
                    self.crc = zlib_ng.crc32(held[span], self.crc)
                if piece.importance is not None:
                    self.crc = zlib_ng.crc32(piece.importance.data, self.crc)
                yield _Loaded(piece, held.__getitem__, extent_crc)


def convert_chunk(store: Store, must_flush: bool, chunk: Chunk) -> Receipt:
    """`must_flush` is for another machine than the journal's, as only it can flush its own cache."""
    inputs = _Inputs(store, chunk)
    with Writer() as writer:
        for loaded in inputs:
            action = loaded.piece.outputs[0].action  # A tensor is copied for every build, or for none.
            if isinstance(action, Copy):
                _write_copies(writer, loaded, action)
            else:
                _write_quantized(writer, loaded)
    if must_flush:
        for shard in writer.shards:
            flush(shard)
    return Receipt(chunk.key, writer.written, chunk.nbytes, inputs.crc, inputs.survey)


def inputs_crc(store: Store, chunk: Chunk) -> int:
    """What `convert_chunk` would put in its receipt, without converting."""
    inputs = _Inputs(store, chunk)
    for _ in inputs:
        pass
    return inputs.crc


def _write_copies(writer: Writer, loaded: _Loaded, action: Copy) -> None:
    slab = loaded.piece.slab
    values = copy_slab(slab, loaded.read, action)
    # A slab that isn't transposed is whole rows, and so the whole of its extent.
    is_the_extent = action == Copy(slab.weight.stored.dtype) and not slab.transposed
    for output in loaded.piece.outputs:
        writer.write(output, loaded.piece.row, [values], loaded.extent_crc if is_the_extent else None)


def _write_quantized(writer: Writer, loaded: _Loaded) -> None:
    piece = loaded.piece
    actions = list({output.action for output in piece.outputs if isinstance(output.action, Quantize)})
    for action, packed in zip(actions, quantize_slab(piece.slab, loaded.read, actions, piece.importance)):
        arrays = packed.as_stored(action.dtype)
        for output in piece.outputs:
            if output.action == action:
                writer.write(output, piece.row, arrays)

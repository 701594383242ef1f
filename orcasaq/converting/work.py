"""Converting one chunk. This runs on a thread, or on a worker of a cluster."""

from collections.abc import Iterator
from typing import NamedTuple

from zlib_ng import zlib_ng

from ..formats.safetensors import Read, Span
from ..rounding.methods import Copy, Repack
from ..rounding.repacking import global_scale, repack_slab
from ..rounding.slabs import copy_slab
from ..source.slabs import Slab
from ..source.store import Store
from ..verifying.survey import Survey
from .bundles import Bundler
from .chunks import Chunk, Piece
from .journal import Receipt
from .writer import Output, Writer, flush


class _Loaded(NamedTuple):
    piece: Piece
    read: Read  # Serves the piece's bytes from memory.
    span_crc: int | None  # Of the bytes that it lies in, if that is known.


class _Inputs:
    """Reads a chunk, a step at a time. It surveys the source, and keeps a checksum of all that the outputs rest on."""

    def __init__(self, read: Read, chunk: Chunk) -> None:
        self.survey = Survey()
        self.importance_crc = chunk.importance_crc
        self.crc = self.importance_crc
        self._chunk = chunk
        self._read = read

    def __iter__(self) -> Iterator[_Loaded]:
        for extent, pieces in self._chunk.steps:
            data = memoryview(self._read(extent.span))
            extent_crc = self.survey.add(extent, data)
            self.crc = zlib_ng.crc32(extent_crc.to_bytes(4), self.crc)
            for piece in pieces:
                own = piece.span
                offset = own.start - extent.span.start
                held: dict[Span, bytes | memoryview] = {own: data[offset : offset + own.nbytes]}
                for span in piece.side_spans:
                    held[span] = self._read(span)
                    self.crc = zlib_ng.crc32(held[span], self.crc)
                yield _Loaded(piece, held.__getitem__, extent_crc if own == extent.span else None)


def convert_chunk(read: Read, must_flush: bool, chunk: Chunk) -> Receipt:
    """`must_flush` is for another machine than the journal's, as only it can flush its own cache."""
    inputs = _Inputs(read, chunk)
    with Writer() as writer:
        bundler = Bundler(writer)
        for loaded in inputs:
            _write_piece(writer, bundler, loaded)
        bundler.finish()
    if must_flush:
        for shard in writer.shards:
            flush(shard)
    return Receipt(
        chunk.key, writer.written, chunk.nbytes, inputs.crc, inputs.survey, importance_crc=inputs.importance_crc
    )


def inputs_crc(store: Store, chunk: Chunk) -> int:
    """What `convert_chunk` would put in its receipt, without converting."""
    inputs = _Inputs(store.prefetch(chunk.spans()), chunk)
    for _ in inputs:
        pass
    return inputs.crc


def _write_piece(writer: Writer, bundler: Bundler, loaded: _Loaded) -> None:
    piece = loaded.piece
    for action, outputs in piece.treatment.others.items():
        if isinstance(action, Copy):
            _write_copy(writer, loaded, action, outputs)
        else:
            _write_repacked(writer, loaded, action, outputs)
    if piece.treatment.roundings:
        assert isinstance(piece.slab, Slab)
        bundler.add(piece, piece.slab.encoded(loaded.read))


def _write_copy(writer: Writer, loaded: _Loaded, action: Copy, outputs: list[Output]) -> None:
    slab = loaded.piece.slab
    values = copy_slab(slab, loaded.read, action)
    is_unchanged = isinstance(slab, Slab) and slab.is_all_of_its_span and action == Copy(slab.weight.stored.dtype)
    for output in outputs:
        writer.write(output, loaded.piece.row, [values], loaded.span_crc if is_unchanged else None)


def _write_repacked(writer: Writer, loaded: _Loaded, action: Repack, outputs: list[Output]) -> None:
    slab = loaded.piece.slab
    row = loaded.piece.row
    assert isinstance(slab, Slab)
    arrays = repack_slab(slab, loaded.read, action).as_stored(action.dtype)
    codes_are_unchanged = slab.is_all_of_its_span and slab.weight.dtype != "I8"
    for output in outputs:
        writer.write(output, row, arrays, loaded.span_crc if codes_are_unchanged else None)
        matrix, row_in_matrix = divmod(row, output.stored[0].shape[-2])
        if action.global_scale and row_in_matrix == 0:
            writer.write(output._replace(stored=output.stored[-1:]), matrix, [global_scale(slab, loaded.read)])

"""Comparing builds' tensors with their source's. It is read once for all of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from ..artifact.naming import module_key
from ..artifact.reader import BuildReader
from ..artifact.rows import BuiltRows
from ..errors import OrcaError, some
from ..formats.safetensors import Read, Span
from ..planning.layout import Layout
from ..planning.roles import LINEAR_ROLES
from ..planning.tensors import ModelTensor
from ..source.formulas import Formula
from ..source.prefetching import serve_from
from ..source.slabs import Slab
from ..source.store import Store
from ..threads import map_in_order, threads_to_read
from .closeness import Check, choose_check
from .survey import Surveyor, in_chunks


class _Batch(NamedTuple):
    """About a chunk of one build's tensor."""

    comparison: Comparison
    tensor: ModelTensor
    check: Check
    pieces: list[BuiltRows]


class Comparison:
    """Of one build. Its `problems` are complete once `compare_with_source` has had it."""

    def __init__(self, reader: BuildReader, layout: Layout) -> None:
        self.reader = reader
        self.layout = layout
        self.notes: list[str] = []
        self.faults: dict[ModelTensor, str] = {}
        self.held: dict[ModelTensor, None] = {}
        absent = []
        for tensor in layout.tensors:
            forms = reader.counterparts(layout, tensor)
            if _is_stored_as_the_runtime_holds_it(reader, layout, tensor):
                forms = []
            self.held |= dict.fromkeys(form for form in forms if form.size)
            if not forms and layout.split(tensor):
                absent.append(tensor)
        self._lost = [tensor.name for tensor in absent if reader.manifest or _is_essential(reader, layout, tensor)]
        if absent and not self._lost:
            self.notes.append(
                f"Not compared, as other tools drop or reshape them: {some(each.name for each in absent)}."
            )

    @property
    def problems(self) -> list[str]:
        problems = [f"the build lacks {some(self._lost)}"] if self._lost else []
        return problems + [self.faults[tensor] for tensor in self.held if tensor in self.faults]

    def batches(self, tensor: ModelTensor) -> Iterator[_Batch]:
        """A tensor that can't even be compared goes in `faults`."""
        try:
            check = choose_check(self.reader, self.layout, tensor)
            pieces = (piece for rows in self.reader.rows(tensor) for piece in rows.pieces())
            for some_pieces in in_chunks((piece, piece.part.span.nbytes) for piece in pieces):
                yield _Batch(self, tensor, check, some_pieces)
        except OrcaError as error:
            self.faults[tensor] = str(error)


def compare_with_source(comparisons: Sequence[Comparison], surveyor: Surveyor | None = None) -> None:
    """They all have the same source. What is read also counts toward the `surveyor`'s checksum."""
    store = comparisons[0].layout.source.store
    find_faults = partial(_find_faults, store, surveyor)
    for found in map_in_order(find_faults, _side_by_side(comparisons), threads_to_read(store)):
        for batch, fault in found:
            batch.comparison.faults.setdefault(batch.tensor, fault)


def _side_by_side(comparisons: Iterable[Comparison]) -> Iterator[list[_Batch]]:
    """Each build's batch for the same rows of a tensor."""
    streams_by_name = defaultdict(list)
    for comparison in comparisons:
        for tensor in comparison.held:
            streams_by_name[tensor.name].append(comparison.batches(tensor))
    for streams in streams_by_name.values():
        for batches in zip_longest(*streams):
            yield list(filter(None, batches))


def _find_faults(store: Store, surveyor: Surveyor | None, batches: list[_Batch]) -> list[tuple[_Batch, str]]:
    pieces = [piece for batch in batches for piece in batch.pieces]
    read = store.prefetch({span for piece in pieces for span in _source_spans(piece)})
    return [(batch, fault) for batch in batches if (fault := _first_fault(batch, read, surveyor))]


def _first_fault(batch: _Batch, read: Read, surveyor: Surveyor | None) -> str | None:
    read_build = batch.comparison.reader.checkpoint.store.read
    try:
        for piece in batch.pieces:
            read_piece = serve_from({span: memoryview(read(span)) for span in _source_spans(piece)})
            if fault := batch.check(piece, read_piece, read_build):
                return f"{batch.tensor.name} differs from {_place_of(piece.part)}: {fault}"
            if surveyor and isinstance(piece.part, Slab):
                surveyor.add([piece.part], read_piece)
    except OrcaError as error:
        return str(error)
    return None


def _source_spans(piece: BuiltRows) -> list[Span]:
    return [piece.part.span, *piece.part.side_spans()]


def _place_of(slab: Slab | Formula) -> str:
    name = slab.weight.stored.name
    return f"{name} at row {slab.rows[0]}" if isinstance(slab, Slab) else f"what the runtime makes of {name}"


def _is_stored_as_the_runtime_holds_it(reader: BuildReader, layout: Layout, tensor: ModelTensor) -> bool:
    """Other tools write a model that they have loaded: its norms shifted, and its convolutions turned."""
    is_changed_on_load = layout.family.zero_centered_norms and ("norm" in tensor.name or "conv" in tensor.name)
    return not reader.manifest and is_changed_on_load


def _is_essential(reader: BuildReader, layout: Layout, tensor: ModelTensor) -> bool:
    is_fused = module_key(layout.fused_path(tensor)) in reader.modules
    return tensor.is_matrix and tensor.role in LINEAR_ROLES and not is_fused and not layout.is_mtp(tensor.name)

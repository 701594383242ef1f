"""The weights that a finished build holds, ours or another tool's, under whatever names it has for them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from orcasaq.artifact.reader import BuildReader
from orcasaq.artifact.rows import BuiltRows
from orcasaq.errors import OrcaError
from orcasaq.formats.dtypes import FLOATS
from orcasaq.formats.encoded import Encoded
from orcasaq.planning.layout import Layout
from orcasaq.planning.tensors import ModelTensor
from orcasaq.source.prefetching import read_at_once
from orcasaq.source.slabs import Slab

from .assembling import Placed, Weights
from .decoding import Piece
from .sites import Site
from .variants import Candidate, Order


class Built:
    """A variant. The build has a layout of its own, so its rows are matched by where in the release they come from."""

    def __init__(self, reader: BuildReader, layout: Layout) -> None:
        self._reader = reader
        self._layout = layout
        self._tensors_by_weight: dict[str, list[ModelTensor]] = defaultdict(list)
        for tensor in layout.tensors:
            for name in tensor.sources:
                self._tensors_by_weight[name].append(tensor)

    def candidate(self, sites: Sequence[Site]) -> Candidate:
        """Raises if the build lacks something. Where it is known to hold the source's weights, those are shared."""
        return {site: self for site in sites if any(map(self._may_differ, site.tensors))}

    def load(self, order: Order) -> Weights:
        def built_pieces(tensor: ModelTensor) -> list[Placed] | None:
            if not self._may_differ(tensor):
                return None
            found = list(self._rows_of(tensor))
            if order.stack is not None:
                found = _within(found, list(order.site.slabs_of(order.stack)))
            return self._read([piece for rows in found for piece in rows.pieces()])

        return order.send(built_pieces)

    def _forms_of(self, tensor: ModelTensor) -> list[ModelTensor]:
        """Empty if the release's values can't be had back from the build's."""
        forms: list[ModelTensor] = []
        for own in self._tensors_by_weight[tensor.sources[0]]:
            wanted = self._layout.split(own)
            if not wanted or any(form.formula for form in wanted):
                return []
            held = self._reader.counterparts(self._layout, own)
            if not held:
                name = self._reader.checkpoint.store.name
                raise OrcaError(f"{name} has no {own.name}: is it a build of this source?")
            forms += held
        return forms

    def _may_differ(self, tensor: ModelTensor) -> bool:
        if not tensor.is_encoded and tensor.source_dtype not in FLOATS:
            return False
        if not self._reader.manifest:
            return bool(self._forms_of(tensor))
        # Ours hold other tensors as the source gives them, in whatever form the runtime wants.
        forms = [form for form in self._forms_of(tensor) if form.is_matrix]
        return any(self._reader.quant(form) or self._reader.dtype(form) != form.source_dtype for form in forms)

    def _rows_of(self, tensor: ModelTensor) -> Iterator[BuiltRows]:
        sources = set(tensor.sources)
        for form in self._forms_of(tensor):
            yield from (rows for rows in self._reader.rows(form) if rows.part.weight.name in sources)

    def _read(self, found: list[BuiltRows]) -> list[Placed]:
        read = read_at_once(self._reader.checkpoint.store, [span for rows in found for span in rows.spans()])
        placed = []
        for rows in found:
            assert isinstance(rows.part, Slab)
            codes = rows.codes(read)
            if rows.add_one:  # transformers adds the one itself.
                codes = Encoded.unscaled(rows.values(read) - np.float32(1))
            placed.append(Placed(rows.part, Piece(codes, str(rows.fields[0]))))
        return placed


def _within(found: list[BuiltRows], slabs: list[Slab]) -> list[BuiltRows]:
    """The build's rows for just these slabs, in their order."""
    by_weight = defaultdict(list)
    for rows in found:
        by_weight[rows.part.weight.name].append(rows)
    matched = []
    for slab in slabs:
        cuts = [_cut_to(rows, slab) for rows in by_weight[slab.weight.name]]
        if not any(cuts):
            raise OrcaError(f"the build arranges {slab.weight.name} in a way that can't be matched with the source")
        matched.append(next(filter(None, cuts)))
    return matched


def _cut_to(rows: BuiltRows, slab: Slab) -> BuiltRows | None:
    assert isinstance(rows.part, Slab)
    held = rows.part.columns if slab.transposed else rows.part.rows
    wanted = slab.columns if slab.transposed else slab.rows
    if wanted[0] not in held:
        return None
    start = held.index(wanted[0])
    cut = rows.cut(start, start + len(wanted))
    return cut if cut.part == slab else None

"""Some rows of a tensor in a finished build: where their bytes lie, and what they stand for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..formats.dtypes import FLOATS, widen
from ..formats.encoded import Encoded
from ..formats.quant import GLOBAL_DIVISOR, GLOBAL_LARGEST, NVFP4_LARGEST, Affine, Packed, Quant
from ..formats.safetensors import Read, Span, Stored
from ..rounding.kernels.matrices import as_encoded, decode, dequantize
from ..rounding.slabs import naming_non_finite
from ..source.encodings.scales import under_global
from ..source.formulas import Formula
from ..source.slabs import Slab


class BuiltRows(NamedTuple):
    part: Slab | Formula  # Where in the source they come from.
    row: int  # The first of them, in the stored tensor.
    fields: tuple[Stored, ...]  # The weight, and its scales and biases if it has them.
    quant: Quant | None
    global_scale: Stored | None
    add_one: bool

    def cut(self, start: int, stop: int) -> BuiltRows:
        assert isinstance(self.part, Slab)
        return self._replace(part=self.part.cut(start, stop), row=self.row + start)

    def pieces(self) -> Iterator[BuiltRows]:
        for row, piece in self.part.pieces():
            yield self._replace(part=piece, row=self.row + row)

    def spans(self) -> list[Span]:
        spans = list(map(self._span_in, self.fields))
        return [*spans, self.global_scale.span] if self.global_scale else spans

    def codes(self, read: Read) -> Encoded | Affine:
        arrays = [field.array(read, self._span_in(field)).reshape(self.part.shape[0], -1) for field in self.fields]
        weight, *grids = arrays
        dtype = self.fields[0].dtype
        if self.quant is None:
            return Encoded.unscaled(weight, dtype) if dtype in FLOATS else Encoded.unscaled(widen(weight, dtype))
        if self.quant.is_affine:
            scales, biases = (widen(grid, field.dtype) for grid, field in zip(grids, self.fields[1:]))
            return Affine(Packed(weight, scales, biases), self.quant)
        matrix = as_encoded(Packed(weight, *grids), self.quant)
        return matrix._replace(scales=self._under_global(matrix.scales, read))

    def values(self, read: Read) -> np.ndarray:
        """In float32."""
        codes = self.codes(read)
        if isinstance(codes, Affine):
            return dequantize(*codes)
        if self.quant is None:
            return widen(codes.codes, codes.dtype)
        with naming_non_finite(self.fields[0]):
            return decode(codes, "F32")

    def _span_in(self, field: Stored) -> Span:
        rows, columns = self.part.shape
        if self.quant is None:  # Not by its own rows, as a convolution may be stored with its axes swapped.
            return field.elements(self.row * columns, (self.row + rows) * columns)
        return field.rows(self.row, self.row + rows)

    def _under_global(self, scales: np.ndarray, read: Read) -> np.ndarray:
        if self.global_scale is None:
            return scales
        values = widen(self.global_scale.array(read), self.global_scale.dtype)
        value = values[self.row // self.fields[0].shape[-2] if len(values) > 1 else 0]
        if self.global_scale.name.endswith(f".{GLOBAL_LARGEST}"):
            value = value / np.float32(NVFP4_LARGEST)
        return under_global(scales, value, divides=self.global_scale.name.endswith(GLOBAL_DIVISOR))

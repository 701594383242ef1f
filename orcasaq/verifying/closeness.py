"""How near to its source each tensor of a build must be, by what was done to it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..artifact.reader import BuildReader
from ..artifact.rows import BuiltRows
from ..errors import OrcaError
from ..formats.dtypes import ceil_div, widen
from ..formats.encoded import Encoded
from ..formats.quant import Affine
from ..formats.safetensors import Read
from ..planning.copying import find_repack
from ..planning.entries import Entry
from ..planning.layout import Layout
from ..planning.tensors import ModelTensor
from ..rounding.calibration import BITS_WORTH_CORRECTING
from ..rounding.importance import importance
from ..rounding.kernels.matrices import as_encoded, compare, dequantize, quantize
from ..rounding.methods import Copy, Quantize, Repack, Rounding
from ..rounding.slabs import copy_slab, decode_slab, naming_non_finite
from ..source.slabs import Slab

# Weighted and calibrated rounding trade weight error for output error, up to about twice nearest's.
ERROR_ALLOWANCE = 3.5
# A matrix of zeros scores 1, and an unrelated one 1.4.
MOST_RELATIVE_ERROR = 0.9
_SCALE_PRECISION = 2**-8
_FIRST_ROUNDED = 8  # One row in this many.
_F16_UNDERFLOW = 128 * 2**-25  # The largest code, times what F16 can lose of a tiny BF16 scale.
# Of the weights of a slab that is rounded again. The last bit of a column's importance can vary between machines.
_MOST_CHANGED = 0.002

Check = Callable[[BuiltRows, Read, Read], str | None]  # With readers of the source and the build, to any fault.


def choose_check(reader: BuildReader, layout: Layout, tensor: ModelTensor) -> Check:
    action = _entry_in(reader, layout, tensor).action
    if isinstance(action, Copy):
        unchanged = "BF16" if tensor.is_encoded else tensor.source_dtype
        if action.dtype not in (unchanged, layout.float_types.of(tensor)):
            raise OrcaError(f"{tensor.name} is {action.dtype} in the build, but {unchanged} in the source")
        return partial(_copy_fault, action)
    if isinstance(action, Repack):
        return partial(_repack_fault, layout.dtype)
    if reader.manifest and not reader.manifest.source.checksum and not action.rounding.needs_data:
        # Without a checksum, only rounding it again can tell this source from a fine-tune of it.
        action = action._replace(rounding=action.rounding.in_format_1(action.quant.bits))
        return partial(_reproduction_fault, action, _importance_in_format_1(layout, tensor))
    if reader.manifest and action.rounding.needs_data and _makes_up_for_its_inputs(reader, layout, tensor):
        action = action._replace(quant=action.quant._replace(bits=BITS_WORTH_CORRECTING))
    return partial(_rounding_fault, action)


def _entry_in(reader: BuildReader, layout: Layout, tensor: ModelTensor) -> Entry:
    """What the build did to the tensor. If it doesn't say how it rounded, it may have used data."""
    dtype = reader.dtype(tensor)
    quant = reader.quant(tensor)
    if quant is None:
        return Entry(tensor, Copy(dtype, tensor.add_one))
    manifest = reader.manifest
    repack = find_repack(layout, tensor)
    if manifest and isinstance(repack, Repack) and repack.quant == quant:
        return Entry(tensor, repack)
    rounding = manifest.rounding if manifest else Rounding.CALIBRATED
    return Entry(tensor, Quantize(quant, rounding, dtype if dtype == "F16" else "BF16"))


def _makes_up_for_its_inputs(reader: BuildReader, layout: Layout, tensor: ModelTensor) -> bool:
    """Such a matrix may be as far from the source as those are."""
    if (tensor.role, tensor.projection) != ("routed", "down"):
        return False
    for other in layout.tensors:
        if (other.role, other.layer) == ("routed", tensor.layer):
            quants = [reader.quant(form) for form in reader.counterparts(layout, other)]
            if any(quant and quant.bits <= BITS_WORTH_CORRECTING for quant in quants):
                return True
    return False


def _importance_in_format_1(layout: Layout, tensor: ModelTensor) -> np.ndarray:
    """Its search weighed all of a head's columns alike."""
    return np.ones(tensor.shape[-1], np.float32) if tensor is layout.head else importance(layout, tensor)


def _copy_fault(action: Copy, piece: BuiltRows, read: Read, read_build: Read) -> str | None:
    expected = widen(copy_slab(piece.part, read, action), action.dtype)
    return None if piece.values(read_build).tobytes() == expected.tobytes() else "its bytes changed"


def _repack_fault(dtype: str, piece: BuiltRows, read: Read, read_build: Read) -> str | None:
    exact = decode_slab(_slab_of(piece), read, "F32")
    values = piece.values(read_build)
    allowed = _F16_UNDERFLOW if dtype == "F16" else 0
    is_exact = np.array_equal(values, exact) or np.allclose(values, exact, rtol=0, atol=allowed)  # The first is quick.
    return None if is_exact else "it should be an exact copy, and isn't"


def _reproduction_fault(
    action: Quantize, column_importance: np.ndarray, piece: BuiltRows, read: Read, read_build: Read
) -> str | None:
    (packed,) = quantize(_slab_of(piece).encoded(read), [action], column_importance, plainly=True)
    values = piece.values(read_build)
    changed = np.count_nonzero(values != dequantize(packed, action.quant)) / values.size
    return None if changed <= _MOST_CHANGED else f"{changed:.1%} of its weights aren't what {action.rounding} gives"


def _rounding_fault(action: Quantize, piece: BuiltRows, read: Read, read_build: Read) -> str | None:
    slab = _slab_of(piece)
    rounded = piece.codes(read_build) if action.quant.is_affine else Encoded.unscaled(piece.values(read_build))
    with naming_non_finite(slab.weight.stored):
        matrix = slab.encoded(read)
        error, length = compare(matrix, action.dtype, rounded)
        # Some rows have less error than all do. What even that allows needs no more rounding.
        for rows in (ceil_div(len(matrix.codes), _FIRST_ROUNDED), len(matrix.codes)):
            allowed = _allowed_error(_nearest_error(matrix.first_rows(rows), action), length)
            if error <= allowed:  # Written so that NaN fails.
                return None
    length = max(length, 1e-30)
    return f"its error is {error / length:.1%}, and {action.quant} allows {allowed / length:.1%}"


def _nearest_error(matrix: Encoded, action: Quantize) -> float:
    (packed,) = quantize(matrix, [action._replace(rounding=Rounding.NEAREST)])
    rounded = Affine(packed, action.quant) if action.quant.is_affine else as_encoded(packed, action.quant)
    return compare(matrix, action.dtype, rounded).error


def _allowed_error(nearest_error: float, length: float) -> float:
    allowed = ERROR_ALLOWANCE * nearest_error + _SCALE_PRECISION * length
    allowed = min(allowed, MOST_RELATIVE_ERROR * length)
    return max(allowed, 1.1 * nearest_error)


def _slab_of(piece: BuiltRows) -> Slab:
    """A formula is only ever copied."""
    assert isinstance(piece.part, Slab)
    return piece.part

"""A slab's way into a build. The converter, `verify` and the audit all call this, so what is audited is what ships."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ..errors import OrcaError
from ..formats.dtypes import FLOATS, FP8, NotFinite, are_finite, round_to, widen
from ..formats.quant import Packed
from ..formats.safetensors import Read, Stored
from ..source.formulas import Formula
from ..source.slabs import Slab
from .kernels import matrices
from .methods import Copy, Quantize

# Attention masks and the bounds of clipped layers are infinite on purpose.
_MAY_BE_INFINITE = ("mask", "masked_bias", "_min", "_max")


def quantize_slab(slab: Slab, read: Read, actions: Sequence[Quantize], importance: np.ndarray | None) -> list[Packed]:
    """One result for each action, from one decoding."""
    with naming_non_finite(slab.weight.stored):
        return matrices.quantize(slab.encoded(read), actions, importance)


@contextmanager
def naming_non_finite(origin: Stored) -> Iterator[None]:
    try:
        yield
    except NotFinite as error:
        raise OrcaError(f"{origin} holds {error}") from None


def decode_slab(slab: Slab, read: Read, dtype: str) -> np.ndarray:
    """The slab's values in float32. FP8 is rounded to `dtype`, the model's 16-bit type, as loaders do."""
    stored = slab.weight.stored
    if slab.weight.scales is None:
        raw = slab.raw(read)
        _refuse_non_finite(stored, raw, stored.dtype, "NaN or infinite values")
        return widen(raw, stored.dtype)
    with naming_non_finite(stored):
        return matrices.decode(slab.encoded(read), dtype if slab.weight.dtype in FP8 else "F32")


def copy_slab(slab: Slab | Formula, read: Read, action: Copy) -> np.ndarray:
    """What a build stores for a slab that isn't quantized."""
    stored = slab.weight.stored
    if isinstance(slab, Formula):
        values = slab.evaluate(lambda operand: _operand_values(operand, read))
        if action.dtype not in FLOATS:
            return values
        _refuse_non_finite(stored, values, "F32", "values from which the runtime computes NaN or infinity")
    elif action == Copy(stored.dtype):
        raw = slab.raw(read)
        _refuse_non_finite(stored, raw, stored.dtype, "NaN or infinite values")
        return raw
    else:
        values = decode_slab(slab, read, action.dtype)
    if action.add_one:
        values += 1
    rounded = round_to(values, action.dtype)
    _refuse_non_finite(stored, rounded, action.dtype, f"values too large for {action.dtype}")
    return rounded


def _operand_values(operand: Slab, read: Read) -> np.ndarray:
    is_float = operand.weight.scales or operand.weight.dtype in FLOATS
    return decode_slab(operand, read, "BF16") if is_float else operand.raw(read)


def _refuse_non_finite(origin: Stored, values: np.ndarray, dtype: str, fault: str) -> None:
    if dtype not in FLOATS or are_finite(values, dtype):
        return
    if origin.name.endswith(_MAY_BE_INFINITE) and not np.isnan(widen(values, dtype)).any():
        return
    raise OrcaError(f"{origin} holds {fault}")

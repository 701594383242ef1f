"""Symmetric INT4 and INT8, as compressed-tensors writes them."""

from ...errors import OrcaError
from ...formats.dtypes import FLOATS
from ...formats.encoded import INT4
from ...formats.quant import GROUP_SIZES, WORD_BITS, Quant
from ...formats.safetensors import Stored
from ..checkpoint import Checkpoint
from .grids import block_scales, declared_blocks, find_scale
from .settings import quantization_settings, weight_schemes
from .weight import Hints, Weight

# As packed into words, where a code is its value plus half the range.
_PACKED_DTYPES = {4: INT4, 8: "U8"}


def find_weights(source: Checkpoint, unclaimed: dict[str, Stored], hints: Hints) -> list[Weight]:
    blocks = declared_blocks(source)
    schemes = weight_schemes(quantization_settings(source))
    declared_bits = {str(scheme.get("num_bits")) for scheme in schemes if scheme.get("type") == "int"}
    weights = []
    for tensor in unclaimed.values():
        is_packed = tensor.dtype == "I32" and tensor.name.endswith("_packed")
        if not (is_packed or tensor.dtype == "I8") or len(tensor.shape) < 2:
            continue
        name = tensor.name.removesuffix("_packed")
        scale = find_scale(source, name)
        if scale is None or scale.dtype not in FLOATS:
            continue
        bits = 8
        weight = Weight(name, tensor, "I8")
        if is_packed:
            bits = _packed_bits(source, tensor, declared_bits)
            as_bytes = tensor._replace(dtype="U8", shape=(*tensor.shape[:-1], tensor.row_bytes))
            weight = Weight(name, as_bytes, _PACKED_DTYPES[bits])
        scales = block_scales(tensor, weight.shape, scale, blocks)
        weights.append(weight._replace(scales=scales, exact_quant=_exact_quant(bits, scales.block.columns)))
    return weights


def _packed_bits(source: Checkpoint, tensor: Stored, declared: set[str]) -> int:
    """The config says, unless it has several widths or none. Then the recorded shape does, for one more read."""
    recorded = source.tensors.get(tensor.name.replace("_packed", "_shape"))
    if len(declared) == 1:
        (bits,) = declared
    elif recorded and recorded.nbytes:
        columns = max(1, int(recorded.array(source.store.read)[-1]))
        bits = str(tensor.shape[-1] * WORD_BITS // columns)
    else:
        raise OrcaError(f"{tensor} holds packed integers, but config.json doesn't say how many bits they have")
    if bits not in ("4", "8"):
        raise OrcaError(f"{tensor} is packed INT{bits}, and OrcaSAQ reads INT4 and INT8")
    return int(bits)


def _exact_quant(bits: int, block_columns: int) -> Quant | None:
    """The bias is a power of two times the scale, and so is as exact as that."""
    sizes = [size for size in GROUP_SIZES if block_columns % size == 0]
    return Quant(bits, max(sizes)) if sizes else None

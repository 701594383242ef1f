"""A plan's line for one tensor."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..formats.dtypes import DTYPES
from ..formats.quant import Quant
from ..formats.safetensors import TensorSpec
from ..rounding.methods import Action, Copy, Quantize
from .layout import Layout
from .tensors import ModelTensor


class Entry(NamedTuple):
    """What happens to a tensor in one build. `remark` says why it stays float, or why its groups shrank."""

    tensor: ModelTensor
    action: Action
    remark: str = ""

    @classmethod
    def copied(cls, layout: Layout, tensor: ModelTensor, remark: str = "") -> "Entry":
        return cls(tensor, Copy(layout.float_types.of(tensor), tensor.add_one), remark)

    @property
    def quant(self) -> Quant | None:
        return self.action.quant if isinstance(self.action, Quantize) else None

    @property
    def nbytes(self) -> int:
        if self.quant:
            return self.quant.nbytes(self.tensor.size)
        return self.tensor.size * DTYPES[self.action.dtype].itemsize

    @property
    def specs(self) -> list[TensorSpec]:
        """What stands for it in the build's files."""
        if self.quant:
            return self.quant.tensors(self.tensor.name, self.tensor.shape, self.action.dtype)
        return [TensorSpec(self.tensor.name, self.action.dtype, self.tensor.shape)]


def fused_groups(layout: Layout, entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Matrices by the module that holds them at run time. All in one group must share a format."""
    groups = defaultdict(list)
    for entry in entries:
        if entry.tensor.is_matrix:
            groups[layout.family.fused_path(entry.tensor.path)].append(entry)
    return groups

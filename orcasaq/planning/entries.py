"""A plan's line for one tensor."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..formats.dtypes import DTYPES
from ..formats.quant import Quant
from ..formats.safetensors import TensorSpec
from ..rounding.methods import Action, Copy, Repack
from .layout import Layout
from .tensors import ModelTensor


class Entry(NamedTuple):
    """What happens to a tensor in one build. `remark` says what a user wouldn't expect of it."""

    tensor: ModelTensor
    action: Action
    remark: str = ""

    @classmethod
    def copied(cls, layout: Layout, tensor: ModelTensor, remark: str = "") -> Entry:
        return cls(tensor, Copy(layout.float_types.of(tensor), tensor.add_one), remark)

    @property
    def quant(self) -> Quant | None:
        return None if isinstance(self.action, Copy) else self.action.quant

    @property
    def nbytes(self) -> int:
        if self.quant is None:
            return self.tensor.size * DTYPES[self.action.dtype].itemsize
        return self.quant.nbytes(self.tensor.size) + sum(spec.nbytes for spec in self._global_scale())

    @property
    def specs(self) -> list[TensorSpec]:
        """What stands for it in the build's files, which its siblings may share."""
        name = self.tensor.stored_name
        shape = self.tensor.stored_shape
        if self.quant is None:
            return [TensorSpec(name, self.action.dtype, shape)]
        return self.quant.tensors(name, shape, self.action.dtype) + self._global_scale()

    def _global_scale(self) -> list[TensorSpec]:
        if not (isinstance(self.action, Repack) and self.action.global_scale):
            return []
        name = self.tensor.name.removesuffix("weight") + self.action.global_scale
        return [TensorSpec(name, "F32", self.tensor.shape[:-2])]


def fused_groups(layout: Layout, entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Matrices by the module that holds them at run time. All in one group must share a format."""
    groups = defaultdict(list)
    for entry in entries:
        if entry.tensor.is_matrix:
            groups[layout.fused_path(entry.tensor)].append(entry)
    return groups

"""A stand-in for nn.Linear that can be watched, and products with a stack of matrices."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 32


class Loaded(NamedTuple):
    """A parameter's value. A treated torchao weight comes with the factors for its inputs that undo the treatment."""

    weight: Tensor
    input_scale: Tensor | None = None


class Groups(NamedTuple):
    """How rows are shared out, in order, among the matrices of a stack."""

    counts: list[int]
    ends: Tensor  # Their running total, as int32 on the device.


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch sends float32 to MKL, which leaves AVX-512 unused on AMD. oneDNN is twice as fast there.

    A few rows stay with torch: over so few, one flipped int8 activation moves a score away from Firefly's.
    """
    is_plain = type(weight) is Tensor  # torchao's weights are subclasses.
    is_cpu_float32 = is_plain and weight.is_cpu and rows.dtype == weight.dtype == torch.float32
    has_many_rows = rows.numel() > _FEW_ROWS * rows.shape[-1]
    if _ONEDNN and is_cpu_float32 and has_many_rows:
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


def each_matrix(values: Sequence[Loaded]) -> list[Tensor]:
    """From the source's values for a site: one matrix, several, or a stack."""
    matrices: list[Tensor] = []
    for weight, _ in values:
        matrices += weight.unbind() if weight.ndim == 3 else [weight]
    return matrices


def grouped_linear(rows: Tensor, groups: Groups, stack: Sequence[Loaded]) -> Tensor:
    """`stack` is one [matrices, rows, columns] tensor. Only torchao, whose kernels take one matrix, has one each."""
    if stack[0].weight.ndim == 3:
        return nn.functional.grouped_mm(rows, stack[0].weight.mT, offs=groups.ends)
    outputs = []
    for its_rows, (weight, input_scale) in zip(rows.split(groups.counts), stack):
        if len(its_rows):
            outputs.append(linear(its_rows if input_scale is None else its_rows * input_scale, weight))
    return torch.cat(outputs)


class Linear(nn.Linear):
    """An nn.Linear that shows its inputs to an observer, and scales them if its weight was treated."""

    input_scale: Tensor | None = None
    observer: Callable[[Tensor], None] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.observer:
            self.observer(input)
        if self.input_scale is not None:
            input = input * self.input_scale
        return linear(input, self.weight, self.bias)

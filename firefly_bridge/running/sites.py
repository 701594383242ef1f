"""Sites tie a release's tensors to the parameters that they fill in transformers' model."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from orcasaq.planning.tensors import ModelTensor
from orcasaq.source.slabs import Slab

from .experts import Experts
from .modules import Linear, Loaded
from .tables import Shard


class Target(NamedTuple):
    """A parameter or buffer of transformers' model."""

    module: nn.Module
    attribute: str

    def table(self) -> dict[str, Any]:
        """The dict that holds it. Writing there is fast, and takes tensors that nn.Module would refuse."""
        if self.attribute in self.module._parameters:
            return self.module._parameters
        return self.module._buffers

    def put(self, value: Loaded) -> None:
        self.table()[self.attribute] = value.weight
        if isinstance(self.module, Linear) and self.attribute == "weight":
            vars(self.module)["input_scale"] = value.input_scale


class Conversion:
    """transformers' own rule for one of the few parameters that it joins or splits as it loads them."""

    def __init__(self, model: Any, key: str, rule: Any) -> None:
        self._model = model
        self._key = key
        self._rule = rule
        self._inputs: list[tuple[str, str]] = []

    def add_input(self, source_name: str, pattern: str) -> None:
        self._inputs.append((source_name, pattern))

    def apply(self, values: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """From one value for each input, the parameters by their names in the model."""
        rule = copy.deepcopy(self._rule)  # A rule holds on to the tensors that it is given.
        for (source_name, pattern), value in zip(self._inputs, values):
            rule.add_tensor(self._key, source_name, pattern, value)
        converted = rule.convert(self._key, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}


@dataclass(eq=False)
class Site:
    """The smallest thing whose weights are swapped: a parameter, a table's shard, or a projection of experts."""

    name: str
    dtype: torch.dtype
    device: torch.device
    tensors: list[ModelTensor] = field(default_factory=list)  # Several only if a conversion joins them.
    forms: list[ModelTensor] = field(default_factory=list)  # What a quantized build makes of them.
    targets: list[Target] = field(default_factory=list)  # Experts have none: they are never in the model.
    conversion: Conversion | None = None
    experts: Experts | None = None
    shard: Shard | None = None  # Of a lookup table, which is never in the model either.

    @property
    def tensor(self) -> ModelTensor:
        return self.tensors[0]

    @property
    def module(self) -> nn.Module:
        if self.shard:
            return self.shard.table.module
        return self.experts.module if self.experts else self.targets[0].module

    @property
    def matrices(self) -> int:
        """How many linear layers it is: one, one for each expert, or none."""
        if self.experts:
            return self.experts.count
        is_linear = len(self.tensors) == 1 and self.tensor.is_matrix and isinstance(self.module, Linear)
        return len(self.targets) if is_linear else 0

    def slabs_of(self, stack: range) -> Iterator[Slab]:
        """The rows of these experts, in order."""
        height = self.tensor.shape[-2]
        start = stack.start * height
        stop = stack.stop * height
        row = 0
        for part in self.tensor.parts:
            rows = part.shape[0]
            if row < stop and start < row + rows:
                yield part.cut(max(0, start - row), stop - row)
            row += rows

    def install(self, values: list[Loaded]) -> None:
        repeats = len(self.targets) // len(values)  # An embedding also fills the head that is tied to it.
        for target, value in zip(self.targets, values * repeats, strict=True):
            target.put(value)

    def clear(self) -> None:
        """Free the weights. Zeros of their shape stay, for a model that glances at one."""
        for target in self.targets:
            shape = target.table()[target.attribute].shape
            zeros = torch.zeros((), dtype=self.dtype, device=self.device).expand(shape)
            target.put(Loaded(nn.Parameter(zeros, requires_grad=False)))


def stored_shape(tensor: ModelTensor) -> tuple[int, ...]:
    """Its shape in the release."""
    return tensor.parts[0].weight.shape

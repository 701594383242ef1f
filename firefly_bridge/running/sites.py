"""Sites tie a release's tensors to the parameters that they fill in transformers' model."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from orcasaq.planning.tensors import ModelTensor
from orcasaq.source.slabs import Slab

from .modules import Linear

Pieces = Iterable[tuple[Slab, np.ndarray]]  # One tensor's slabs in order, each with its float32 values.


class Loaded(NamedTuple):
    """The value of one target. A treated weight comes with the factors for its inputs that undo the treatment."""

    weight: torch.Tensor
    input_scale: torch.Tensor | None = None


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
    """The smallest thing whose weights are swapped: one parameter, or one projection of all of a layer's experts."""

    name: str
    dtype: torch.dtype
    device: torch.device
    tensors: list[ModelTensor] = field(default_factory=list)  # Several only if a conversion joins them.
    targets: list[Target] = field(default_factory=list)
    conversion: Conversion | None = None

    @property
    def tensor(self) -> ModelTensor:
        return self.tensors[0]

    @property
    def linears(self) -> list[Linear]:
        """Its modules, if it is one matrix or one stack of them."""
        if len(self.tensors) != 1 or not self.tensor.is_matrix:
            return []
        return [module for module, _ in self.targets if isinstance(module, Linear)]

    def assemble(self, pieces_by_tensor: Iterable[Pieces]) -> list[Loaded]:
        """One value for each target."""
        values = []
        for tensor, pieces in zip(self.tensors, pieces_by_tensor, strict=True):
            if tensor.role == "routed":
                values.append(self._fill_stack(tensor, pieces))
            else:
                values.append(self._fill_as_stored(tensor, pieces))
        if self.conversion:
            values = list(self.conversion.apply(values).values())
        elif self.tensor.role == "routed":
            values = list(values[0].unbind())
        loaded = [Loaded(value) for value in values]
        repeats = len(self.targets) // len(loaded)  # An embedding also fills the head that is tied to it.
        return loaded * repeats

    def install(self, values: list[Loaded]) -> None:
        for target, value in zip(self.targets, values, strict=True):
            target.put(value)

    def clear(self) -> None:
        """Free the weights, and leave their shapes."""
        for target in self.targets:
            shape = target.table()[target.attribute].shape
            hollow = torch.empty(shape, dtype=self.dtype, device="meta")
            target.put(Loaded(nn.Parameter(hollow, requires_grad=False)))

    def _fill_stack(self, tensor: ModelTensor, pieces: Pieces) -> torch.Tensor:
        stack = self._allocate(tensor.shape)  # [experts, rows, columns]
        all_rows = stack.view(-1, tensor.shape[-1])
        row = 0
        for _, values in pieces:
            all_rows[row : row + len(values)] = torch.from_numpy(values)
            row += len(values)
        return stack

    def _fill_as_stored(self, tensor: ModelTensor, pieces: Pieces) -> torch.Tensor:
        """transformers wants the release's own shape, so each slab goes back to where it was cut from."""
        shape = stored_shape(tensor)
        whole = self._allocate(shape)
        all_rows = whole.view(-1, shape[-1] if shape else 1)
        for slab, array in pieces:
            if slab.weight.name != tensor.sources[0]:  # The runtime joins it with other weights.
                continue
            values = torch.from_numpy(array)
            if slab.transposed:
                values = values.T
            if isinstance(slab.rows, tuple):  # Only a slice casts and moves as it copies.
                values = values.to(whole)
            all_rows[_as_index(slab.rows), _as_index(slab.columns)] = values
        return whole

    def _allocate(self, shape: tuple[int, ...]) -> torch.Tensor:
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        # numpy asks for huge pages, which fault in far faster.
        buffer = np.zeros(prod(shape) * self.dtype.itemsize, np.uint8)
        return torch.from_numpy(buffer).view(self.dtype).view(shape)


def stored_shape(tensor: ModelTensor) -> tuple[int, ...]:
    """Its shape in the release."""
    return tensor.parts[0].weight.shape


def _as_index(positions: range | tuple[int, ...]) -> slice | list[int]:
    if isinstance(positions, range):
        return slice(positions.start, positions.stop, positions.step)
    return list(positions)

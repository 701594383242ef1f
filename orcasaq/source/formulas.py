"""Small tensors that a runtime computes from a release's, or rearranges in a way that no slab can describe."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..formats.dtypes import DTYPES, FLOATS, round_to, widen
from ..formats.safetensors import Span
from .encodings.weight import Weight
from .slabs import Slab

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Subtract": np.subtract,
    "Multiply": np.multiply,
    "Divide": np.divide,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Power": np.power,
    "LogAddExp": np.logaddexp,
    "Negative": np.negative,
    "Abs": np.abs,
    "Square": np.square,
    "Exp": np.exp,
    "Tanh": np.tanh,
    "Log1p": np.log1p,
    "Sigmoid": lambda values: 1 / (1 + np.exp(-values)),
    "AsType": np.asarray,
    "Full": np.asarray,
    "Broadcast": np.asarray,
}
OPERATIONS = (*_ELEMENTWISE, "Input", "Constant", "Reshape", "Transpose", "Slice", "Concatenate", "Sqrt")


class Step(Protocol):
    """A node of a trace."""

    @property
    def op(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def argument(self) -> Any: ...
    @property
    def inputs(self) -> tuple[Step, ...]: ...


class Formula(NamedTuple):
    """It takes a slab's place as the one part of its tensor, and is worked out whole, as a single row."""

    tree: Step
    operands: tuple[Slab, ...]  # Each is a whole weight.

    @property
    def weight(self) -> Weight:
        return self.operands[0].weight

    @property
    def shape(self) -> tuple[int, int]:
        return 1, prod(self.tree.shape)

    @property
    def span(self) -> Span:
        return self.operands[0].span

    def side_spans(self) -> list[Span]:
        spans = [operand.span for operand in self.operands[1:]]
        for operand in self.operands:
            spans += operand.side_spans()
        return spans

    def pieces(self, slabs_each: int = 1) -> Iterator[tuple[int, Formula]]:
        yield 0, self

    def evaluate(self, values_of: Callable[[Slab], np.ndarray]) -> np.ndarray:
        """Floats are given and returned in float32."""
        given = {operand.weight.name: values_of(operand) for operand in self.operands}
        with np.errstate(all="ignore"):  # The caller refuses what isn't finite.
            return _evaluate(self.tree, given).reshape(self.shape)


def _evaluate(step: Step, given: dict[str, np.ndarray]) -> np.ndarray:
    """Each result is rounded to its step's type, as MLX rounds it."""
    values = _apply(step, [_evaluate(each, given) for each in step.inputs], given)
    if step.dtype not in FLOATS:
        return values.astype(DTYPES[step.dtype])
    return widen(round_to(np.array(values, np.float32, ndmin=1), step.dtype), step.dtype).reshape(step.shape)


def _apply(step: Step, inputs: list[np.ndarray], given: dict[str, np.ndarray]) -> np.ndarray:
    if step.op == "Input":
        return given[step.argument].reshape(step.shape)
    if step.op == "Constant":
        return np.array(step.argument)
    if step.op == "Reshape":
        return inputs[0].reshape(step.shape)
    if step.op == "Transpose":
        return inputs[0].transpose(step.argument)
    if step.op == "Concatenate":
        return np.concatenate(inputs, step.argument)
    if step.op == "Slice":
        positions = [start + stride * np.arange(length) for start, stride, length in zip(*step.argument, step.shape)]
        return inputs[0][np.ix_(*positions)]
    if step.op == "Sqrt":
        is_reciprocal = step.argument
        return 1 / np.sqrt(inputs[0]) if is_reciprocal else np.sqrt(inputs[0])
    return np.broadcast_to(_ELEMENTWISE[step.op](*inputs), step.shape)

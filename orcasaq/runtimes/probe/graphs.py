"""The graph that `mx.export_function` reports, as one tree of plain data for each output."""

from typing import Any

import mlx.core as mx

DTYPES = {
    "BOOL": mx.bool_,
    "U8": mx.uint8,
    "I8": mx.int8,
    "U16": mx.uint16,
    "I16": mx.int16,
    "U32": mx.uint32,
    "I32": mx.int32,
    "U64": mx.uint64,
    "I64": mx.int64,
    "F16": mx.float16,
    "BF16": mx.bfloat16,
    "F32": mx.float32,
}
_DTYPE_NAMES = {str(dtype): name for name, dtype in DTYPES.items()}
_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten", "Copy", "StopGradient")

Tree = dict[str, Any]


class Graph:
    """`record` is the callback. Each tree is a `planning.tracing.trace.Node`."""

    def __init__(self, input_names: list[str]) -> None:
        self._input_names = input_names
        self._trees: dict[str, Tree] = {}
        self._outputs: list[str] = []

    def outputs(self) -> list[Tree]:
        return [self._trees[key] for key in self._outputs]

    def record(self, event: dict[str, Any]) -> None:
        if event["type"] == "inputs":
            for name, (key, shape, dtype) in zip(self._input_names, event["inputs"], strict=True):
                self._trees[key] = _tree("Input", shape, dtype, name)
        elif event["type"] == "constants":
            for key, value in event["constants"]:
                self._trees[key] = _tree("Constant", value.shape, value.dtype, value.tolist())
        elif event["type"] == "outputs":
            self._outputs = [key for key, _, _ in event["outputs"]]
        elif event["type"] == "primitive":
            inputs = [self._trees[key] for key, _, _ in event["inputs"]]
            for number, (key, shape, dtype) in enumerate(event["outputs"]):
                self._trees[key] = _primitive(event["name"], event["arguments"], inputs, number, shape, dtype)


def _primitive(name: str, arguments: list[Any], inputs: list[Tree], number: int, shape: Any, dtype: Any) -> Tree:
    """Several primitives become one of the few that a layout knows."""
    if name in _RESHAPES:
        return _tree("Reshape", shape, dtype, None, inputs)
    if name == "Split":
        cuts, axis = arguments
        return _slice_along(inputs[0], axis, [0, *cuts][number], shape[axis], dtype)
    if name == "Gather" and len(inputs) == 2 and inputs[1]["op"] == "Constant" and not inputs[1]["shape"]:
        (axis,) = arguments[0]
        position = inputs[1]["argument"] % inputs[0]["shape"][axis]
        return _tree("Reshape", shape, dtype, None, [_slice_along(inputs[0], axis, position, 1, dtype)])
    if name == "Slice":
        starts, _, steps = arguments
        return _tree("Slice", shape, dtype, [list(starts), list(steps)], inputs)
    plain = [each for each in arguments if isinstance(each, int | float | list | tuple)]
    return _tree(name, shape, dtype, plain[0] if len(plain) == 1 else plain, inputs)


def _slice_along(whole: Tree, axis: int, start: int, length: int, dtype: Any) -> Tree:
    starts = [0] * len(whole["shape"])
    starts[axis] = start
    shape = list(whole["shape"])
    shape[axis] = length
    return _tree("Slice", shape, dtype, [starts, [1] * len(shape)], [whole])


def _tree(op: str, shape: Any, dtype: Any, argument: Any, inputs: list[Tree] | None = None) -> Tree:
    return {
        "op": op,
        "shape": list(shape),
        "dtype": _DTYPE_NAMES[str(dtype)],
        "argument": argument,
        "inputs": inputs or [],
    }

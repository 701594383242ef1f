"""Recording what a runtime's loader does to a release, between reading its files and filling its model."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .graphs import DTYPES, Graph
from .loading import NOT_INSTALLED, Loader, describe, replaced
from .modules import role_of
from .traps import find_traps, kind_of


class _Input(NamedTuple):
    name: str
    given_as: str
    shape: list[int]
    dtype: str
    transposed: bool


class _Filled(Exception):
    """The loader has reached `load_weights`."""


def trace(runtime: str, config: dict[str, Any], inputs: list[list[Any]], experts_left_out: int) -> dict[str, Any]:
    """The `outcome` is traced, with `tensors`; unfit, if the result isn't what the model needs; or unknown."""
    loader = Loader(runtime, from_files=False)
    if not loader.is_installed:
        return {"outcome": "unknown", "detail": NOT_INSTALLED}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "model.safetensors").touch()
        try:
            trees = _export(loader, folder, [_Input(*each) for each in inputs])
        except Exception as error:
            return {"outcome": "unknown" if loader.model is None else "unfit", "detail": describe(error, folder)}
    if misfit := _find_misfit(loader.model, trees, experts_left_out):
        return {"outcome": "unfit", "detail": misfit}
    return {"outcome": "traced", "tensors": _describe_tensors(loader.model, trees)}


def _export(loader: Loader, folder: str, inputs: list[_Input]) -> dict[str, Any]:
    loaded: dict[str, mx.array] = {}

    def take_weights(_: Any, weights: list[tuple[str, mx.array]], *__: Any, **___: Any) -> None:
        loaded.update(weights)
        raise _Filled

    def load(*arrays: mx.array) -> list[mx.array]:
        files = {}
        for each, array in zip(inputs, arrays):
            files[each.given_as] = array.swapaxes(-1, -2) if each.transposed else array
        with (
            suppress(_Filled),
            replaced(mx, "load", lambda *_: files),
            replaced(nn.Module, "load_weights", take_weights),
        ):
            loader.load(folder)
        return list(loaded.values())

    graph = Graph([each.name for each in inputs])
    examples = [mx.zeros(each.shape, DTYPES[each.dtype]) for each in inputs]
    with replaced(mx, "contiguous", lambda array, *_, **__: array):  # export_function can't describe it.
        mx.export_function(graph.record, load, *examples)
    return dict(zip(loaded, graph.outputs(), strict=True))


def _find_misfit(model: Any, trees: dict[str, Any], experts_left_out: int) -> str | None:
    parameters = dict(tree_flatten(model.parameters()))
    if extra := sorted(trees.keys() - parameters.keys()):
        return f"its model has no place for {extra[0]}"
    if missing := sorted(parameters.keys() - trees.keys()):
        return f"its model needs {missing[0]}"
    for name, tree in trees.items():
        wanted = list(parameters[name].shape)
        # A router still has a row for every expert.
        gaps = {found - size for found, size in zip(tree["shape"], wanted)}
        if len(tree["shape"]) != len(wanted) or not gaps <= {0, experts_left_out}:
            return f"its model needs {name} as {wanted}, not {tree['shape']}"
    return None


def _describe_tensors(model: Any, trees: dict[str, Any]) -> list[dict[str, Any]]:
    modules = dict(model.named_modules())
    tensors = []
    for name, tree in trees.items():
        if not _reads_the_release(tree):  # A default, which the runtime will fill in for the build too.
            continue
        path, _, leaf = name.rpartition(".")
        while path not in modules:  # A module may keep a list or a dict of arrays.
            path = path.rpartition(".")[0]
        quantizable = leaf == "weight" and hasattr(modules[path], "to_quantized")
        tensors.append({"name": name, "role": role_of(modules, path), "quantizable": quantizable, "tree": tree})
    traps = find_traps(model, {name: tree["dtype"] for name, tree in trees.items()})
    for tensor in tensors:
        tensor["misread_when_packed"] = kind_of(tensor["name"]) in traps.misread
        tensor["widens"] = kind_of(tensor["name"]) in traps.widening
    return tensors


def _reads_the_release(tree: dict[str, Any]) -> bool:
    return tree["op"] == "Input" or any(map(_reads_the_release, tree["inputs"]))

"""orcasaq-layout.json: what a runtime's loader made of a release.

A build keeps it, so that it can be compared with its source whichever runtime is installed by then.
"""

import json
from collections.abc import Iterator
from typing import Any

from ...documents import Record
from ..roles import Role

LAYOUT = "orcasaq-layout.json"
FORMAT = 1


class Node(Record):
    """One step in making a tensor. `op` is an MLX primitive, or Input for a weight whose name is the argument."""

    op: str
    shape: tuple[int, ...]
    dtype: str
    argument: Any = None
    inputs: tuple[Node, ...] = ()

    def walk(self) -> Iterator[Node]:
        yield self
        for node in self.inputs:
            yield from node.walk()

    def sources(self) -> list[str]:
        return list(dict.fromkeys(node.argument for node in self.walk() if node.op == "Input"))


class TracedTensor(Record):
    name: str
    role: Role  # By the classes of its modules.
    quantizable: bool = False
    misread_when_packed: bool = False
    widens: bool = False  # In float32, it would turn the activations to float32.
    tree: Node


class Trace(Record):
    format: int = FORMAT
    runtime: str
    experts: int | None = None  # If it was made with only the first experts of each layer, how many.
    tensors: list[TracedTensor]

    def to_bytes(self) -> bytes:
        document = {"format": self.format} | self.model_dump(exclude_defaults=True)
        return json.dumps(document, separators=(",", ":")).encode() + b"\n"


class Untraceable(Exception):
    """The runtime does something that a layout can't express."""

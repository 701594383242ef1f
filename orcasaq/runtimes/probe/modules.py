"""What each of a model's modules is for, told from the classes that the runtime built it of."""

import re
from typing import Any

import mlx.nn as nn

_TOWER = re.compile(r"Vision|Audio|Projector|Image|Speech|Perceiver")
_MIXER = re.compile(r"Attention|Attn|Mamba|Delta|Mixer|ShortConv|MLA")
_ROUTER = re.compile(r"(Gate|Router)$")
_MLP = re.compile(r"MLP|FFN|FeedForward|Expert")


def role_of(modules: dict[str, Any], path: str) -> str:
    module = modules[path]
    ancestors = _ancestors(modules, path)
    if any(_TOWER.search(type(ancestor).__name__) for ancestor in ancestors):
        return "vision"
    if _is_switch(module):
        return "routed"
    if isinstance(module, nn.Embedding):
        return "embedding"
    for number, ancestor in enumerate(ancestors):
        name = type(ancestor).__name__
        if "Indexer" in name:
            return "other"
        if _ROUTER.search(name):
            return "router"
        if _MIXER.search(name):
            return "attention" if hasattr(module, "to_quantized") else "other"
        if _MLP.search(name) and not _holds_experts(ancestor) and hasattr(module, "to_quantized"):
            return "shared" if _holds_experts(ancestors[number + 1]) else "dense"
    return "other"


def _ancestors(modules: dict[str, Any], path: str) -> list[Any]:
    """The module itself first, and the model last."""
    found = []
    while path:
        if path in modules:
            found.append(modules[path])
        path = path.rpartition(".")[0]
    return [*found, modules[""]]


def _is_switch(module: Any) -> bool:
    return any("SwitchLinear" in kind.__name__ for kind in type(module).__mro__)


def _holds_experts(module: Any) -> bool:
    return any(map(_is_switch, module.modules()))

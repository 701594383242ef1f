"""Measuring releases and builds one decoder layer at a time, and the searches built on that."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .auditing import audit
    from .evaluation import evaluate

__all__ = ["audit", "evaluate"]

# On import, torchao reports each CUDA library that it can't load, and torch reports torchao's deprecations.
for _noisy in ("torchao", "torch.utils._pytree"):
    logging.getLogger(_noisy).addFilter(lambda record: record.levelno >= logging.ERROR)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(".auditing" if name == "audit" else ".evaluation", __name__), name)

"""A forward pass at the model's true size, in which MLX builds the graph and computes nothing.

It takes milliseconds. It shows what names and shapes can't: types that don't mix, operations that a format lacks, and
a runtime that takes a packed weight for a float one.
"""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .loading import describe, never_evaluating, replaced

_TOKENS = 4


@dataclass
class ForwardPass:
    error: str | None = None
    is_widened: bool = False  # Its logits are float32.
    # Modules whose packed weight lent its type to the activations, which turns them into integers.
    misread: set[str] = field(default_factory=set)


class _Finished(Exception):
    pass


def language_model_of(model: Any) -> Any:
    return model.language_model if type(model).__module__.startswith("mlx_vlm") else model


def run_forward(model: Any) -> ForwardPass:
    result = ForwardPass()
    language = language_model_of(model)

    def forward(tokens: mx.array) -> None:
        cache = {"cache": language.make_cache()} if hasattr(language, "make_cache") else {}
        output = language(tokens, **cache)
        result.is_widened = getattr(output, "logits", output).dtype == mx.float32
        raise _Finished

    watcher = _CastWatcher(model, result.misread)
    try:
        with (
            never_evaluating(),
            replaced(nn.Module, "__getattr__", watcher.get_attribute),
            replaced(mx.array, "astype", watcher.cast),
        ):
            # Under compile the tokens are a placeholder, so code that needs their values raises and computes nothing.
            mx.compile(forward)(mx.zeros((1, _TOKENS), mx.int32))
    except _Finished:
        pass
    except Exception as error:
        result.error = describe(error)
    return result


class _CastWatcher:
    """Sees `x.astype(module.weight.dtype)` where the weight is packed."""

    def __init__(self, model: Any, misread: set[str]) -> None:
        paths = {id(module): path for path, module in model.named_modules()}
        get_attribute = nn.Module.__getattr__
        cast = mx.array.astype
        last_read: list[str] = []

        def watched_get(module: Any, name: str) -> Any:
            value = get_attribute(module, name)
            # A module reads its own weight by key, so this is someone else looking.
            if name == "weight" and isinstance(value, mx.array) and value.dtype == mx.uint32 and id(module) in paths:
                last_read[:] = [paths[id(module)]]
            return value

        def watched_cast(array: mx.array, dtype: Any, *rest: Any, **named: Any) -> mx.array:
            if last_read and dtype == mx.uint32 and mx.issubdtype(array.dtype, mx.floating):
                misread.update(last_read)
            return cast(array, dtype, *rest, **named)

        self.get_attribute = watched_get
        self.cast = watched_cast

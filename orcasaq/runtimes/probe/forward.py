"""A forward pass at the model's true size, in which MLX builds the graph and computes nothing.

It takes milliseconds. It shows what names and shapes can't: types that don't mix, and operations that a format lacks.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from .loading import describe, never_evaluating

_TOKENS = 4


@dataclass
class ForwardPass:
    error: str | None = None
    is_widened: bool = False  # Its logits are float32.


class _Finished(Exception):
    """Carries the logits' type out of a pass, before anything is compiled."""


def language_model_of(model: Any) -> Any:
    return model.language_model if type(model).__module__.startswith("mlx_vlm") else model


def run_forward(model: Any) -> ForwardPass:
    outcome = build_graph(model)
    if isinstance(outcome, Exception):
        return ForwardPass(error=describe(outcome))
    return ForwardPass(is_widened=outcome == mx.float32)


def build_graph(model: Any) -> Any:
    """The type of the logits, or what the model raised."""
    language = language_model_of(model)

    def forward(tokens: mx.array) -> None:
        cache = {"cache": language.make_cache()} if hasattr(language, "make_cache") else {}
        output = language(tokens, **cache)
        raise _Finished(getattr(output, "logits", output).dtype)

    with never_evaluating():
        try:
            # Under compile the tokens are a placeholder, so code that needs their values raises and computes nothing.
            mx.compile(forward)(mx.zeros((1, _TOKENS), mx.int32))
        except _Finished as finished:
            return finished.args[0]
        except Exception as error:
            return error

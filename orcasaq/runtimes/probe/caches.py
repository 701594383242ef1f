"""What a runtime keeps for each token of context, seen in a short pass that computes nothing."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from .forward import language_model_of
from .loading import Loader, never_evaluating, replaced

# An array grows with the context if its axis of tokens has one of these lengths, which nothing else in a model has.
_TOKENS = 7  # With over 8, mlx-vlm's GLM would also fill the buffer that `prompt_tokens` allows for.
_CAPACITY = 1021
_WINDOW_NAMES = ("max_size", "chunk_size", "window_size")


class _Finished(Exception):
    pass


def measure_cache(runtime: str, config: str) -> dict[str, Any]:
    """`stores` has the fixed bytes, the bytes a token and the window of each of the model's caches."""
    language = language_model_of(_model_without_weights(runtime, config))
    caches = import_module(f"{runtime.replace('-', '_')}.models.cache").make_prompt_cache(language)
    for cache in _each_cache(caches):
        if hasattr(cache, "step"):
            cache.step = _CAPACITY
    stores: list[tuple[float, float, int | None]] = []

    def forward(tokens: mx.array) -> None:
        language(tokens, cache=caches)
        stores.extend(map(_describe, _each_cache(caches)))
        raise _Finished

    with suppress(_Finished), never_evaluating():
        mx.compile(forward)(mx.zeros((1, _TOKENS), mx.int32))
    return {"stores": stores}


def _model_without_weights(runtime: str, config: str) -> Any:
    loader = Loader(runtime, from_files=False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(config)
        Path(folder, "model.safetensors").touch()
        with suppress(Exception), replaced(mx, "load", lambda *_: {}):  # It fails once the model is made.
            loader.load(folder)
    loader.model.set_dtype(mx.bfloat16)
    loader.model.eval()
    return loader.model


def _each_cache(value: Any) -> Iterator[Any]:
    """A cache may hold others."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _each_cache(item)
    elif "Cache" in type(value).__name__:
        yield value
        yield from _each_cache(list(vars(value).values()))


def _describe(cache: Any) -> tuple[float, float, int | None]:
    fixed_bytes = 0.0
    token_bytes = 0.0
    for _, array in tree_flatten(dict(vars(cache))):
        if not isinstance(array, mx.array):
            continue
        if _CAPACITY in array.shape:
            token_bytes += array.nbytes / _CAPACITY
        elif array.shape[-2:-1] == (_TOKENS,):
            token_bytes += array.nbytes / _TOKENS
        else:
            fixed_bytes += array.nbytes
    if getattr(cache, "buf_kv", None) is not None:  # It keeps one row for every `ratio` tokens.
        rows = cache.buf_kv if cache.pooled is None else cache.pooled
        token_bytes += rows.nbytes / rows.shape[1] / cache.ratio
    windows = [getattr(cache, name, None) for name in _WINDOW_NAMES]
    return fixed_bytes, token_bytes, next(filter(None, windows), None)

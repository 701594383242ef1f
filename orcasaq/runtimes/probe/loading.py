"""Running a runtime's own loader, and seeing how far it gets."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .stand_ins import do_nothing

NOT_INSTALLED = "it is not installed; OrcaSAQ's `vlm` extra brings both runtimes"
_MAX_MESSAGE_LENGTH = 250


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def never_evaluating() -> Iterator[None]:
    """The model has its true size, and its files are holes."""
    with replaced(mx, "eval", do_nothing), replaced(mx, "async_eval", do_nothing):
        yield


class Loader:
    """One call of a runtime's `load_model`. Once `model` is set, whatever fails is the weights' doing.

    In both runtimes an architecture is a module with a class named Model, and one Model may hold another.
    """

    _current: Loader | None = None

    def __init__(self, runtime: str, from_files: bool) -> None:
        self.runtime = runtime
        self.model: Any = None
        self.make_again: Callable[[], Any] = do_nothing
        self._from_files = from_files
        self._package = runtime.replace("-", "_")

    @property
    def is_installed(self) -> bool:
        return self._package in sys.modules or importlib.util.find_spec(self._package) is not None

    @property
    def version(self) -> str:
        return version(self.runtime)

    def load(self, folder: str) -> None:
        if self._package not in sys.modules:
            spec = importlib.util.find_spec(self._package)
            assert spec
            sys.modules[self._package] = importlib.util.module_from_spec(spec)  # Skips the package's own imports.
        nn.Module.__init_subclass__ = classmethod(_watch)
        with replaced(Loader, "_current", self), never_evaluating():
            importlib.import_module(f"{self._package}.utils").load_model(Path(folder), lazy=True)

    def _construct(self, construct: Callable[..., None], model: Any, *arguments: Any, **named: Any) -> None:
        for config in arguments:
            if not self._from_files and hasattr(config, "model_path"):
                config.model_path = None  # Or it would map its large tables from files itself.
        try:
            construct(model, *arguments, **named)
        except Exception:
            self.model = None
            raise
        self.model = model
        self.make_again = lambda: model.__class__(*arguments, **named)


def describe(error: Exception, folder: str = "\0") -> str:
    message = " ".join(str(error).replace(folder, "the build").split())
    return f"{type(error).__name__}: {message[:_MAX_MESSAGE_LENGTH].rstrip('.')}"


def _watch(subclass: Any) -> None:
    if subclass.__name__ != "Model":
        return
    construct = subclass.__init__

    @functools.wraps(construct)
    def watched(*arguments: Any, **named: Any) -> None:
        if Loader._current:
            Loader._current._construct(construct, *arguments, **named)
        else:
            construct(*arguments, **named)

    subclass.__init__ = watched

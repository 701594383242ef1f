"""Run as a script by runtime_check: loads builds with the runtime's own loader.

It has a process to itself because it replaces the runtime's tokenizer and image libraries with stand-ins.
They take seconds to import and play no part in loading weights.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_UNUSED = ("transformers", "torch", "requests", "huggingface_hub", "PIL", "cv2", "scipy")
_MAX_MESSAGE_LENGTH = 400


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


class _Anything(type):
    """A class that has every attribute, and can be called, subscripted or inherited from."""

    def __getattr__(cls, name: str) -> Any:
        return _stand_in(name)

    def __getitem__(cls, _: Any) -> Any:
        return cls


def _stand_in(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Anything(name, (), {"__init__": _do_nothing, "__init_subclass__": _do_nothing})


class _StandInImporter:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name.partition(".")[0] not in _UNUSED:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__dict__["__getattr__"] = _stand_in


class _Construction:
    """Sees whether a loader got as far as making its model. What fails after that is the weights' doing.

    In both runtimes an architecture is a module with a class named Model, and one Model may hold another.
    """

    def __init__(self) -> None:
        import mlx.nn

        self.succeeded = False
        mlx.nn.Module.__init_subclass__ = classmethod(lambda subclass: self._watch(subclass))

    def _watch(self, subclass: Any) -> None:
        if subclass.__name__ != "Model":
            return
        construct = subclass.__init__

        @functools.wraps(construct)
        def watched(*arguments: Any, **named: Any) -> None:
            try:
                construct(*arguments, **named)
            except Exception:
                self.succeeded = False
                raise
            self.succeeded = True

        subclass.__init__ = watched


def _load(runtime: str, folder: str) -> Any:
    package = runtime.replace("-", "_")
    if package not in sys.modules:
        spec = importlib.util.find_spec(package)
        if spec is None:
            raise ImportError("it is not installed")
        sys.modules[package] = importlib.util.module_from_spec(spec)  # Skips the package's own imports.
    loaded = importlib.import_module(f"{package}.utils").load_model(Path(folder), lazy=True)
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _shifted_only_in_release(model: Any, release: dict[str, list[int]], shifted: Sequence[str]) -> list[str]:
    """Vectors that the runtime shifts when it sees the release's names, and wouldn't in this build."""
    import mlx.core as mx
    from mlx.utils import tree_flatten

    try:
        from_release = model.sanitize({name: mx.zeros(shape) for name, shape in release.items()})
    except Exception:  # It can't read the release's layout, so there is nothing to compare with.
        return []
    differing = []
    for name, from_build in tree_flatten(model.parameters()):
        if from_build.ndim != 1 or not from_build.size or name not in from_release:
            continue
        our_shift = 1 if name.removesuffix(".weight") in shifted else 0
        if from_release[name].flatten()[0].item() != from_build[0].item() + our_shift:
            differing.append(name)
    return differing


def probe(
    runtimes: list[str], folders: list[str], release: dict[str, list[int]] | None = None, shifted: Sequence[str] = ()
) -> tuple[str, str]:
    """The first runtime that loads every folder, or "rejected" or "unknown"; and a note."""
    construction = _Construction()
    unknown = []
    rejections = []
    for runtime in runtimes:
        try:
            for folder in folders:
                construction.succeeded = False
                model = _load(runtime, folder)
        except Exception as error:
            message = " ".join(str(error).replace(folder, "the build").split())
            message = message[:_MAX_MESSAGE_LENGTH].rstrip(".")
            if construction.succeeded:
                rejections.append(f"{runtime} would not load this build: {type(error).__name__}: {message}.")
            else:
                unknown.append(f"{runtime} can't set up this model ({message})")
            continue
        if release and (names := _shifted_only_in_release(model, release, shifted)):
            note = f"{runtime} shifts {len(names)} tensors such as {names[0]} only in a release (see add_one)."
            return "rejected", note
        return runtime, " ".join([f"Names and shapes match what {runtime} expects.", *rejections])
    if rejections:
        return "rejected", rejections[0]
    return "unknown", "; ".join(unknown)


if __name__ == "__main__":
    sys.meta_path.insert(0, _StandInImporter())
    print("\n" + json.dumps(probe(**json.load(sys.stdin))))

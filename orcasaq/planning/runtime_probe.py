"""Run as a script by runtime_check: loads hollow builds with the runtime's own loader.

It has a process to itself because it replaces the runtime's tokenizer and image libraries with stand-ins.
They take seconds to import and play no part in loading weights.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

_UNUSED = ("transformers", "torch", "requests", "huggingface_hub", "PIL", "cv2", "scipy")
_INSTALLERS = ("load_weights", "quantize", "_quantize", "sanitize", "sanitize_weights", "load_model_weights")


class _Anything(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), dict.fromkeys(("__init__", "__init_subclass__"), lambda *_, **__: None))

    def __getitem__(cls, _: Any) -> Any:
        return cls


class _StandIns:
    def find_spec(self, name: str, *_: Any) -> Any:
        unused = name.partition(".")[0] in _UNUSED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if unused else None  # type: ignore[arg-type]

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__dict__["__getattr__"] = lambda name: _Anything.__getattr__(_Anything("", (), {}), name)


def _loader(runtime: str) -> Any:
    package = runtime.replace("-", "_")
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ImportError("it is not installed")
    sys.modules[package] = importlib.util.module_from_spec(spec)  # Skips the package's own imports.
    return importlib.import_module(f"{package}.utils").load_model


def _changed_only_in_release(model: Any, release: dict[str, list[int]], shifted: list[str]) -> list[str]:
    """Vectors that the runtime shifts when it sees the release's names, and wouldn't in this build."""
    import mlx.core as mx
    from mlx.utils import tree_flatten

    try:
        expected = model.sanitize({name: mx.zeros(shape) for name, shape in release.items()})
    except Exception:  # It can't read the release's layout, so there is nothing to compare with.
        return []
    return [
        name
        for name, loaded in tree_flatten(model.parameters())
        if loaded.ndim == 1
        and loaded.size
        and name in expected
        and expected[name].flatten()[0].item() != loaded[0].item() + (name.removesuffix(".weight") in shifted)
    ]


def probe(
    runtimes: list[str], folders: list[str], release: dict[str, list[int]], shifted: list[str]
) -> tuple[str, str]:
    unknown, mismatches = [], []
    for runtime in runtimes:
        try:
            load = _loader(runtime)
            models = [load(Path(folder), lazy=True) for folder in folders]
        except Exception as error:
            message = " ".join(str(error).split())[:400].replace(folders[0], "the build").rstrip(".")
            steps = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
            if steps.intersection(_INSTALLERS):
                mismatches.append(f"{runtime} would not load this build: {type(error).__name__}: {message}.")
            else:
                unknown.append(f"{runtime} can't set up this model ({message})")
            continue
        model = models[0][0] if isinstance(models[0], tuple) else models[0]
        if release and (changed := _changed_only_in_release(model, release, shifted)):
            return (
                "mismatch",
                f"{runtime} shifts {len(changed)} tensors such as {changed[0]} only in a release (see add_one).",
            )
        return runtime, " ".join([f"Names and shapes match what {runtime} expects.", *mismatches])
    return ("mismatch", mismatches[0]) if mismatches else ("unknown", "; ".join(unknown))


if __name__ == "__main__":
    sys.meta_path.insert(0, _StandIns())
    print("\n" + json.dumps(probe(**json.load(sys.stdin))))

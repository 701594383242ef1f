"""Stand-ins for the runtimes' tokenizer and image libraries. They take seconds to import, and load no weights."""

import importlib.machinery
import sys
from types import ModuleType
from typing import Any

_UNUSED = ("transformers", "torch", "requests", "huggingface_hub", "PIL", "cv2", "scipy")


def install_stand_ins() -> None:
    sys.meta_path.insert(0, _Importer())


def do_nothing(*_: Any, **__: Any) -> None:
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
    return _Anything(name, (), {"__init__": do_nothing, "__init_subclass__": do_nothing})


class _Importer:
    def find_spec(self, name: str, *_: Any) -> Any:
        if name.partition(".")[0] not in _UNUSED:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__dict__["__getattr__"] = _stand_in

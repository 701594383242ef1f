"""Convert FP8 mixture-of-experts releases to mixed-precision MLX builds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import OrcaError

if TYPE_CHECKING:
    from .api import convert, plan, verify
    from .publishing import publish

__all__ = ["OrcaError", "convert", "plan", "publish", "verify"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `orcasaq --help` doesn't wait for numpy.
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(".publishing" if name == "publish" else ".api", __name__), name)

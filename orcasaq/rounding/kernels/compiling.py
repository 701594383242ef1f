"""How the kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

from ...stopping import abandonably

# Kernels allocate nothing, so they can do without reference counts, which are atomic and slow.
inlined = njit(error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True)


class _QuickCache(FunctionCache):
    """numba's own first imports all that compiling takes, which is a third of a conversion's start-up."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        return self._load_overload(signature, context)


def kernel(function: Callable[..., None]) -> Any:
    """A loop that Python calls, compiled once and kept on disk.

    numba watches only the file that defines a function, and not those of what it inlines. It names the cache after
    the function, so a digest of every kernel file goes into that name.
    """
    function.__qualname__ += f"_{_digest_of_sources()}"
    compiled = njit(function, nogil=True, error_model="numpy", _nrt=False)
    compiled.compile = partial(_compile_apart, compiled.compile)
    with suppress(RuntimeError):  # With no folder to write to, each run compiles it again.
        compiled._cache = _QuickCache(function)
    return compiled


def _compile_apart(compile_for: Callable[[Any], Any], signature: Any) -> Any:
    """It takes seconds, and Ctrl-C shouldn't wait for it. Python's exit must, or LLVM would be torn down in use."""
    return abandonably(partial(compile_for, signature), daemon=False)


@cache
def _digest_of_sources() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]

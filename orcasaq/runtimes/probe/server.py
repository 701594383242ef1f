"""The probe's loop: a line of JSON in, a line of JSON out."""

import gc
import json
import os
import resource
import select
import sys
from collections.abc import Callable
from typing import Any

from .stand_ins import install_stand_ins

IDLE_SECONDS = 20
_OPEN_FILES = 10240  # The most that macOS allows.


def serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a runtime prints is no answer.
    gc.set_threshold(200_000)
    _allow_many_files()
    install_stand_ins()
    from .caches import measure_cache
    from .checking import check
    from .loading import describe
    from .tracing import trace

    tasks: dict[str, Callable[..., dict[str, Any]]] = {"trace": trace, "check": check, "cache": measure_cache}
    while select.select([sys.stdin], [], [], IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        task, arguments = json.loads(line)
        try:
            answer = tasks[task](**arguments)
        except Exception as error:
            answer = {"outcome": "unknown", "detail": describe(error)}
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # There is nothing to clean up that is worth the wait.


def _allow_many_files() -> None:
    """MLX keeps every shard open, and a Mac's shell starts with a limit of 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 < soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

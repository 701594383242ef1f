"""The probe: a process that holds the runtimes, and answers one question at a time.

It is a process of its own because it replaces parts of MLX, and the libraries that the runtimes import.
A plan asks it several questions, so it stays until it has been idle for a moment.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

_ROOT = Path(__file__).parents[2]
# With -P, nothing is imported from the working folder, which may be a release.
_START = "import sys; sys.path.insert(0, sys.argv[1]); from orcasaq.runtimes.probe.server import serve; serve()"


class ProbeFailure(Exception):
    """The probe ended without an answer."""


class _Probe:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = 0
        self._log: IO[bytes]

    def start(self) -> subprocess.Popen[bytes]:
        is_ours = self._owner == os.getpid()  # A forked child must not share its parent's pipes.
        if self._process is None or not is_ours or self._process.poll() is not None:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, _ROOT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
            self._owner = os.getpid()
        return self._process

    def ask(self, question: str) -> bytes:
        with self._lock:
            # The first try can meet a probe that is just leaving.
            answer = self._try(question) or self._try(question)
            if not answer:
                raise ProbeFailure(f"the runtime's process ended without an answer: {self._cause_of_death()}")
        return answer

    def _cause_of_death(self) -> str:
        assert self._process
        code = self._process.returncode
        ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ", after ".join([str(ending), *last_words])

    def _try(self, question: str) -> bytes:
        process = self.start()
        assert process.stdin and process.stdout
        answer = b""
        try:
            process.stdin.write(question.encode() + b"\n")
            process.stdin.flush()
            answer = process.stdout.readline()
        except BrokenPipeError:
            pass
        except BaseException:  # Ctrl-C. Its answer would be taken for the next one.
            process.kill()
            raise
        finally:
            if not answer:
                process.wait()
        return answer


_probe = _Probe()


def start_probe() -> None:
    """Lets it import MLX while the caller does other things."""
    _probe.start()


def ask_probe(task: str, **arguments: Any) -> dict[str, Any]:
    return json.loads(_probe.ask(json.dumps([task, arguments])))

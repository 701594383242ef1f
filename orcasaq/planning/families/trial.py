"""Trying a user's patterns on a release's names before they are relied on.

A regular expression can take for ever, and only a process can be stopped. So this file also runs as a script.
"""

import json
import re
import signal
import subprocess
import sys
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .family import Family

CPU_SECONDS = 2.0
CPU_SECONDS_PER_NAME = 50e-6


class _Step(NamedTuple):
    key: str
    pattern: str
    replacement: str | None = None


def find_fault(family: Family, names: list[str], max_length: int) -> str | None:
    """Why the family can't be applied to these names, if it can't."""
    steps = [_Step("rename", *rewrite) for rewrite in family.rename.items()]
    steps += [_Step("trace_as", *rewrite) for rewrite in family.trace_as.items()]
    for key in ("drop", "allow_zeros", "add_one", "channels_last", "keep_float"):
        if pattern := getattr(family, key):
            steps = [_Step(key, pattern), *steps, _Step(key, pattern)]
    steps.append(_Step("stack_as", r"\.experts\.(\d+\.)?", f".{family.stack_as}."))
    steps.append(_Step("module_paths", r"\.weight$", ""))
    steps += [_Step("module_paths", *rewrite) for rewrite in family.module_paths.items()]
    steps += [_Step("fuses", *rewrite) for rewrite in family.fuses.items()]
    request = json.dumps([steps, names, max_length])
    trial = subprocess.run([sys.executable, "-I", __file__], input=request, capture_output=True, text=True, check=True)
    return json.loads(trial.stdout)


def _run(steps: list[_Step], names: set[str], max_length: int) -> str | None:
    def stop(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS + CPU_SECONDS_PER_NAME * len(names))
    for key, pattern, replacement in steps:
        rewritten = set()
        try:
            compiled = re.compile(pattern)
            for name in names:
                compiled.search(name)
                result = name if replacement is None else compiled.sub(replacement, name)
                if len(result) > max_length:
                    return f"{key}: {pattern!r} makes a name of over {max_length:,} characters from {name[:100]}"
                rewritten.add(result)
        except TimeoutError:
            return f"{key}: {pattern!r} takes too long to match. Look for a repeat within a repeat, such as (a+b?)+"
        names = rewritten
    return None


def _main() -> None:
    steps, names, max_length = json.load(sys.stdin)
    fault = _run(steps, set(names), max_length)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(json.dumps(fault))


if __name__ == "__main__":
    _main()

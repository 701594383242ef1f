"""Asking the installed MLX runtimes whether they would load a build."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ..documents import json_bytes
from ..source.checkpoint import CONFIG, INDEX
from .families.family import Family
from .plan import Build

UNCHECKED = "Loading is unchecked"
_PROBE = Path(__file__).with_name("runtime_probe.py")


class Loading(NamedTuple):
    """`runtime` is the first that loads it. If there is none, either one rejects it or none knows the model."""

    runtime: str | None
    is_rejected: bool
    note: str


def check_planned(builds: tuple[Build, ...]) -> Loading:
    """Before any weight is read."""
    layout = builds[0].layout
    request: dict[str, Any] = {"runtimes": layout.family.runtimes}
    if not layout.family.built_in:
        request["release"] = {name: weight.shape for name, weight in layout.weights.items()}
        request["shifted"] = [tensor.path for tensor in layout.tensors if tensor.add_one]
    with tempfile.TemporaryDirectory() as scratch:
        request["folders"] = [_hollow_copy(build, Path(scratch, build.name)) for build in builds]
        return _run_probe(request)


def check_finished(folder: Path, family: Family) -> Loading:
    """Loading is lazy, so this reads headers only."""
    return _run_probe({"runtimes": family.runtimes, "folders": [str(folder)]})


def _run_probe(request: dict[str, Any]) -> Loading:
    # -P keeps the script's own folder off the import path.
    probe = subprocess.run([sys.executable, "-P", _PROBE], input=json.dumps(request), capture_output=True, text=True)
    if probe.returncode:
        last_line = probe.stderr.strip().rpartition("\n")[2]
        return Loading(None, False, f"{UNCHECKED}: the runtime failed to start ({last_line}).")
    outcome, detail = json.loads(probe.stdout.splitlines()[-1])
    if outcome == "rejected":
        return Loading(None, True, detail)
    if outcome == "unknown":
        return Loading(None, False, f"{UNCHECKED}: {detail}.")
    return Loading(outcome, False, detail)


def _hollow_copy(build: Build, folder: Path) -> str:
    """The build with true headers and no data. Sparse files take no space, and MLX loads lazily."""
    folder.mkdir()
    for shard in build.shards:
        shard.create(folder)
    (folder / INDEX).write_bytes(json_bytes(build.index))
    (folder / CONFIG).write_bytes(json_bytes(build.config))
    return str(folder)

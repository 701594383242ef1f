"""Asking the installed MLX runtime whether it would load a planned build, before any weight is read."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from ..documents import json_bytes
from ..errors import OrcaError
from ..source.checkpoint import CONFIG, INDEX
from .plan import Build

_PROBE = Path(__file__).with_name("runtime_probe.py")


def check_loading(builds: tuple[Build, ...]) -> tuple[str | None, str]:
    """The runtime that loads the builds, and a note. Raises if the runtime knows the model and rejects a build."""
    layout = builds[0].layout
    family = layout.family
    with tempfile.TemporaryDirectory() as scratch:
        folders = [_hollow_copy(build, Path(scratch, str(build.bits))) for build in builds]
        request = {"runtimes": family.runtimes, "folders": folders, "release": {}, "shifted": []}
        if not family.built_in:
            request["release"] = {name: weight.stored.shape for name, weight in layout.weights.items()}
            request["shifted"] = [tensor.path for tensor in layout.tensors if tensor.add_one]
        # -P keeps the script's own folder off the import path.
        probe = subprocess.run(
            [sys.executable, "-P", _PROBE], input=json.dumps(request), capture_output=True, text=True
        )
    if probe.returncode:
        return (
            None,
            f"Loading is unchecked: the runtime failed to start ({probe.stderr.strip().rpartition(chr(10))[2]}).",
        )
    outcome, detail = json.loads(probe.stdout.splitlines()[-1])
    if outcome == "mismatch":
        raise OrcaError(
            f"{detail} A family file (--family) can describe the difference; --no-runtime-check converts regardless."
        )
    return (None, f"Loading is unchecked: {detail}.") if outcome == "unknown" else (outcome, detail)


def _hollow_copy(build: Build, folder: Path) -> str:
    """The build with true headers and no data. Sparse files take no space, and MLX loads lazily."""
    folder.mkdir()
    for shard in build.shards:
        shard.create(folder)
    (folder / INDEX).write_bytes(json_bytes(build.index))
    (folder / CONFIG).write_bytes(json_bytes(build.config))
    return str(folder)

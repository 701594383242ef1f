"""Asking the installed MLX runtimes whether they would load a build, and run it."""

import tempfile
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..artifact.manifest import RuntimeRecord
from ..artifact.naming import CONFIG
from ..documents import Record, json_bytes
from ..planning.families.family import Family
from ..planning.plan import Build
from ..source.checkpoint import INDEX
from .process import ProbeFailure, ask_probe

UNCHECKED = "Loading is unchecked"
VISION_RUNTIME = "mlx-vlm"


class _Answer(Record):
    """One runtime's. It is `unknown` if the runtime couldn't even set the model up."""

    runtime: str
    outcome: Literal["loads", "rejects", "unknown"]
    version: str = ""
    detail: str = ""
    ran_forward: bool = False
    widens: bool = False

    def __str__(self) -> str:
        if self.outcome == "unknown":
            return f"{self.runtime} can't set up this model ({self.detail})."
        if self.outcome == "rejects":
            return f"{self.runtime} would not load this build: {self.detail}."
        text = f"Names and shapes match what {self.runtime} expects"
        text += ", and so does a forward pass." if self.ran_forward else "; it can't try a forward pass here."
        if self.widens:
            text += " It will compute in float32, which doubles the KV cache."
        return text


class Loading(NamedTuple):
    """`runtime` is the first that loads the builds. Without one, they are rejected or the model is unknown."""

    runtime: str | None
    is_rejected: bool
    note: str
    checked: list[RuntimeRecord]


def check_planned(builds: tuple[Build, ...]) -> Loading:
    """Before any weight is read."""
    layout = builds[0].layout
    extras: dict[str, Any] = {}
    if layout.trace is None and not layout.family.built_in:
        extras["release"] = {name: weight.shape for name, weight in layout.weights.items()}
        extras["shifted"] = [tensor.path for tensor in layout.tensors if tensor.add_one]
    has_tower = any(entry.tensor.role == "vision" for entry in builds[0].entries)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [_hollow_copy(build, Path(scratch, build.name)) for build in builds]
        return _check(layout.family, folders, has_tower, extras)


def check_finished(folder: Path, family: Family, has_tower: bool) -> Loading:
    """Loading is lazy, so this reads headers only."""
    return _check(family, [folder.resolve()], has_tower, {})


def _check(family: Family, folders: list[Path], has_tower: bool, request: dict[str, Any]) -> Loading:
    """Every runtime should load a vision model. A text model is for the first one that does."""
    answers = []
    for runtime in family.runtimes:
        answers.append(_ask(runtime, folders, request))
        if answers[-1].outcome == "loads" and not has_tower:
            break
    loading = [answer.runtime for answer in answers if answer.outcome == "loads"]
    rejecting = [answer for answer in answers if answer.outcome == "rejects"]
    checked = []
    for answer in answers:
        if answer.outcome != "unknown":
            checked.append(RuntimeRecord(name=answer.runtime, version=answer.version, loads=answer.outcome == "loads"))
    for answer in rejecting:
        if not loading or (has_tower and answer.runtime == VISION_RUNTIME):
            return Loading(None, True, str(answer), checked)
    if not loading:
        return Loading(None, False, f"{UNCHECKED}: {' '.join(map(str, answers))}", checked)
    told = [answer for answer in answers if answer.outcome != "unknown" or answer.runtime == VISION_RUNTIME]
    return Loading(loading[0], False, " ".join(map(str, told)), checked)


def _ask(runtime: str, folders: list[Path], request: dict[str, Any]) -> _Answer:
    """Its answer for the first folder that doesn't load, or else for the last."""
    for folder in folders:
        try:
            answer = _Answer(runtime=runtime, **ask_probe("check", runtime=runtime, folder=str(folder), **request))
        except ProbeFailure as failure:
            answer = _Answer(runtime=runtime, outcome="unknown", detail=str(failure))
        if answer.outcome != "loads":
            break
    return answer


def _hollow_copy(build: Build, folder: Path) -> Path:
    """The build with true headers and no data. Sparse files take no space, and MLX loads lazily."""
    folder.mkdir()
    for shard in build.shards:
        shard.create(folder)
    (folder / INDEX).write_bytes(json_bytes(build.index))
    (folder / CONFIG).write_bytes(json_bytes(build.config))
    return folder

"""orcasaq.json: where a build came from, and its checksums."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from ..documents import digest, json_bytes, parse_json, write_atomically
from ..errors import OrcaError
from ..families import find_family
from ..planning.plan import Build, Plan
from ..planning.summary import summarize_build
from ..source.checkpoint import CONFIG, INDEX
from ..source.side_files import read_license

MANIFEST = "orcasaq.json"
EVALUATION = "orcasaq-eval.json"
EVALUATION_PLOT = "orcasaq-eval.png"
FORMAT = 1


def describe_job(build: Build, rounding: str, calibration: dict[str, Any] | None) -> dict[str, Any]:
    """Everything that decides a build's bytes."""
    source, family = build.layout.source, build.layout.family
    usual = find_family(source.config["model_type"])
    return {
        "orcasaq": version("orcasaq"),
        "source": {
            "name": source.store.name,
            "revision": source.store.revision,
            "fingerprint": source.fingerprint,
            "config": digest(source.config),
        },
        "bits": build.bits,
        "policy": build.policy.document(),
        "rounding": rounding,
        "calibration": calibration,
        "family": None if family == usual else family.model_dump(mode="json", exclude_defaults=True),
    }


def finish_build(plan: Plan, build: Build, folder: Path, job: dict[str, Any], crcs: dict[str, int]) -> None:
    """Write everything but the weights. config.json comes last: without it nothing loads."""
    small = plan.side_files | {INDEX: json_bytes(build.index), CONFIG: json_bytes(build.config)}
    files = {name: _checked(len(data), zlib_ng.crc32(data)) for name, data in small.items()}
    for shard in build.shards:
        crc = zlib_ng.crc32(shard.header)
        for tensor in shard.tensors:
            crc = zlib_ng.crc32_combine(crc, crcs[tensor.name], tensor.nbytes)
        files[shard.file] = _checked(shard.size, crc)
    manifest = {
        "format": FORMAT,
        **job,
        "license": read_license(build.layout.source.store),
        "runtime": plan.runtime,
        "dropped": {reason: len(names) for reason, names in build.layout.dropped.items()},
        "summary": summarize_build(build),
        "files": dict(sorted(files.items())),
        "tensors": {name: f"{crcs[name]:08x}" for name in sorted(build.tensors)},
    }
    config = small.pop(CONFIG)
    for name, data in (
        small | {MANIFEST: json_bytes(manifest | {"crc32": _own_crc(manifest)}), CONFIG: config}
    ).items():
        write_atomically(folder / name, data)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for a build that another tool made."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    manifest = parse_json(path.read_bytes(), path)
    if type(manifest.get("format")) is int and manifest["format"] > FORMAT:
        raise OrcaError(f"{path} has format {manifest['format']}; upgrade OrcaSAQ to read it")
    if manifest.get("crc32") != _own_crc(manifest):
        raise OrcaError(f"{path} is damaged or was edited: its own checksum is wrong")
    return manifest


def read_evaluation(folder: Path) -> dict[str, Any] | None:
    """What `orcasaq eval` measured, unless it was measured on another build."""
    path, manifest = folder / EVALUATION, read_manifest(folder)
    if not path.exists() or not manifest:
        return None
    evaluation = parse_json(path.read_bytes(), path)
    return evaluation if evaluation.get("manifest_crc32") == manifest["crc32"] else None


def _checked(size: int, crc: int) -> dict[str, Any]:
    return {"bytes": size, "crc32": f"{crc:08x}"}


def _own_crc(manifest: dict[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != "crc32"}
    return f"{zlib_ng.crc32(json.dumps(rest, sort_keys=True).encode()):08x}"

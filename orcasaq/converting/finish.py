"""Writing everything in a build but its weights."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from zlib_ng import zlib_ng

from .. import disk
from ..artifact.checksums import damaged_files
from ..artifact.manifest import (
    MANIFEST,
    CalibrationText,
    Coverage,
    FileRecord,
    Manifest,
    Settings,
    SourceRecord,
    crc_text,
)
from ..documents import json_bytes, write_atomically
from ..errors import OrcaError
from ..formats.checksums import Checksums
from ..formats.safetensors import Shard
from ..planning.families.family import find_family
from ..planning.plan import Build, Plan
from ..planning.summary import summarize_build
from ..rounding.methods import is_calibrated
from ..source.checkpoint import CONFIG, INDEX


def settings_of(build: Build, calibration: CalibrationText | None) -> Settings:
    family = build.layout.family
    is_usual = family == find_family(build.layout.source.config["model_type"])
    return Settings(
        orcasaq=version("orcasaq"),
        bits=build.bits,
        policy=build.policy.document(),
        rounding=build.rounding,
        calibration=calibration,
        family=None if is_usual else family.model_dump(mode="json", exclude_defaults=True),
        target=build.target,
        dtype=build.layout.choices.dtype,
        mtp=build.layout.choices.mtp,
    )


def finish_build(
    plan: Plan,
    build: Build,
    folder: Path,
    settings: Settings,
    source: SourceRecord,
    written: Checksums,
    coverage: Mapping[int, Coverage],
) -> None:
    """config.json comes last, because nothing loads without it."""
    small_files = plan.side_files | {INDEX: json_bytes(build.index)}
    config = json_bytes(build.config)
    files = {}
    for name, data in (small_files | {CONFIG: config}).items():
        files[name] = FileRecord(bytes=len(data), crc32=crc_text(zlib_ng.crc32(data)))
    for shard in build.shards:
        files[shard.file] = FileRecord(bytes=shard.size, crc32=crc_text(_crc_of_shard(shard, written)))
    manifest = Manifest(
        **dict(settings),
        source=source,
        license=plan.license,
        runtime=plan.runtime,
        checked=list(plan.checked),
        dropped={reason: len(names) for reason, names in build.layout.dropped.items()},
        summary=summarize_build(build, plan.cache),
        coverage=_coverage_in(build, coverage),
        files=dict(sorted(files.items())),
        tensors={name: crc_text(written.crc(tensor)) for name, tensor in sorted(build.tensors.items())},
    )
    if disk.IS_MACOS:
        _read_back(folder, build, manifest)
    for name, data in small_files.items():
        write_atomically(folder / name, data)
    write_atomically(folder / MANIFEST, manifest.to_bytes())
    write_atomically(folder / CONFIG, config)


def _read_back(folder: Path, build: Build, manifest: Manifest) -> None:
    """The checksums come from memory, and APFS has been reported to lose parallel writes."""
    shards = {shard.file: manifest.files[shard.file] for shard in build.shards}
    if problems := damaged_files(folder, manifest.model_copy(update={"files": shards})):
        raise OrcaError(
            f"{folder} didn't read back as it was written: {problems[0]}. The same command writes those parts again"
        )


def _coverage_in(build: Build, by_layer: Mapping[int, Coverage]) -> list[Coverage]:
    """Other builds of the job may have had more layers calibrated."""
    routed = [entry for entry in build.entries if entry.tensor.role == "routed"]
    layers = {entry.tensor.layer for entry in routed if is_calibrated(entry.action)}
    return [by_layer[layer] for layer in sorted(by_layer) if layer in layers]


def _crc_of_shard(shard: Shard, written: Checksums) -> int:
    crc = zlib_ng.crc32(shard.header)
    for tensor in shard.tensors:
        crc = zlib_ng.crc32_combine(crc, written.crc(tensor), tensor.nbytes)
    return crc

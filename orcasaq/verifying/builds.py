"""`orcasaq verify`: checking finished MLX builds, ours or another tool's."""

from pathlib import Path

from ..artifact.checksums import damaged_files
from ..artifact.manifest import read_manifest
from ..artifact.naming import find_builds
from ..artifact.reader import BuildReader
from ..errors import OrcaError
from ..planning.families.family import Family
from ..planning.layout import Layout
from ..planning.roles import layer_of
from ..results import Verification
from ..runtimes.check import UNCHECKED
from .comparison import compare_with_source
from .identity import SourceIdentity
from .structure import index_problems, module_problems

_PROBLEMS_SHOWN = 20


def verify_builds(out: str | Path, source: str | Path | None = None, revision: str | None = None) -> list[Verification]:
    """Raises, listing the problems, unless all are sound."""
    checker = _SourceChecker(source, revision) if source is not None else None
    results = [_verify_build(folder, checker) for folder in find_builds(out)]
    lines = []
    for result in results:
        lines += [f"{result.build}: {problem}" for problem in result.problems]
    if len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [f"and {len(lines) - _PROBLEMS_SHOWN} more"]
    if lines:
        raise OrcaError("\n  ".join(["verification failed:", *lines]))
    return results


class _SourceChecker:
    """Compares builds with one source, which it surveys once for all of them."""

    def __init__(self, source: str | Path, revision: str | None) -> None:
        self._source = source
        self._revision = revision
        self._identities: dict[tuple[str | None, str], SourceIdentity] = {}

    def check(self, reader: BuildReader, result: Verification) -> None:
        layout = reader.layout_of(self._source, self._revision)
        identity = self._identity(layout, reader.family)
        comparison = compare_with_source(reader, layout, identity.surveyor)
        result.problems += comparison.problems
        result.notes += comparison.notes
        try:
            identity.record()  # A build and its source may hold the same damage.
        except OrcaError as error:
            result.problems.append(str(error))
            return
        made_from = reader.manifest.source if reader.manifest else None
        if made_from and made_from.checksum and not identity.has_weights_of(made_from):
            result.problems.append(f"it was made from other weights than this source's: those of {made_from.name}")

    def _identity(self, layout: Layout, family: Family) -> SourceIdentity:
        key = (layout.source.store.revision, family.model_dump_json())
        return self._identities.setdefault(key, SourceIdentity(layout, progress=False))


def _verify_build(folder: Path, checker: _SourceChecker | None) -> Verification:
    result = Verification(folder)
    try:
        manifest = read_manifest(folder)
        if manifest:
            result.problems += damaged_files(folder, manifest)
        reader = BuildReader(folder)
    except OrcaError as error:
        result.problems.append(str(error))
        return result
    if manifest is None:
        result.notes.append("There is no OrcaSAQ manifest, so there are no checksums to check.")
    elif manifest.format > 1 and manifest.runtime is None:
        result.notes.append(f"{UNCHECKED}: no runtime was seen to load this build when it was made.")
    result.problems += index_problems(reader)
    depth = reader.checkpoint.depth
    for key, problem in module_problems(reader):
        # Other tools leave multi-token prediction layers without overrides, and no runtime loads them.
        is_never_loaded = not manifest and depth and (layer_of(key) or 0) >= depth
        (result.notes if is_never_loaded else result.problems).append(problem)
    if checker:
        checker.check(reader, result)
    return result

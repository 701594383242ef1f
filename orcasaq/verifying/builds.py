"""`orcasaq verify`: checking finished MLX builds, ours or another tool's."""

from collections import defaultdict
from pathlib import Path

from ..artifact.checksums import damaged_files
from ..artifact.manifest import read_manifest
from ..artifact.naming import find_builds
from ..artifact.reader import BuildReader
from ..errors import OrcaError
from ..planning.roles import layer_of
from ..results import Verification
from ..runtimes.check import UNCHECKED
from ..source.checkpoint import Checkpoint, open_checkpoint
from .comparison import Comparison, compare_with_source
from .identity import SourceIdentity
from .structure import index_problems, module_problems

_PROBLEMS_SHOWN = 20
_Results = dict[BuildReader, Verification]


def verify_builds(out: str | Path, source: str | Path | None = None, revision: str | None = None) -> list[Verification]:
    """Raises, listing the problems, unless all are sound."""
    results = [Verification(folder) for folder in find_builds(out)]
    readable = {}
    for result in results:
        if reader := _check_alone(result):
            readable[reader] = result
    if source is not None:
        for (its_revision, _), alike in _by_source(readable, source, revision).items():
            _check_against(open_checkpoint(source, its_revision), alike)
    lines = []
    for result in results:
        lines += [f"{result.build}: {problem}" for problem in result.problems]
    if len(lines) > _PROBLEMS_SHOWN:
        lines[_PROBLEMS_SHOWN:] = [f"and {len(lines) - _PROBLEMS_SHOWN} more"]
    if lines:
        raise OrcaError("\n  ".join(["verification failed:", *lines]))
    return results


def _by_source(results: _Results, source: str | Path, revision: str | None) -> dict[tuple[str | None, str], _Results]:
    """By the source's revision, and the family that says how to read it."""
    groups: dict[tuple[str | None, str], _Results] = defaultdict(dict)
    for reader, result in results.items():
        groups[revision or reader.revision_of(source), reader.family.model_dump_json()][reader] = result
    return groups


def _check_against(source: Checkpoint, results: _Results) -> None:
    """The source is read once for all of these builds."""
    comparisons = [Comparison(reader, reader.arrange(source)) for reader in results]
    identity = SourceIdentity(comparisons[0].layout, progress=False)
    compare_with_source(comparisons, identity.surveyor)
    for comparison, result in zip(comparisons, results.values()):
        result.problems += comparison.problems
        result.notes += comparison.notes
        if problem := _problem_with_source(comparison.reader, identity):
            result.problems.append(problem)


def _problem_with_source(reader: BuildReader, identity: SourceIdentity) -> str | None:
    try:
        identity.refuse_damage()  # A build and its source may hold the same damage.
    except OrcaError as error:
        return str(error)
    made_from = reader.manifest.source if reader.manifest else None
    if made_from and made_from.checksum and not identity.has_weights_of(made_from):
        return f"it was made from other weights than this source's: those of {made_from.name}"
    return None


def _check_alone(result: Verification) -> BuildReader | None:
    """Adds to the result what shows without the source. None if the build can't even be opened."""
    folder = result.build
    try:
        manifest = read_manifest(folder)
        if manifest:
            result.problems += damaged_files(folder, manifest)
        reader = BuildReader(folder)
    except OrcaError as error:
        result.problems.append(str(error))
        return None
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
    return reader

"""The Python interface. Each function is one verb of the command line."""

import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import OrcaError, naming_extras, printable, some
from .families import find_family
from .formats import BITS
from .planning.layout import Layout
from .planning.plan import Build, Plan
from .planning.policy import Policy, load_policy
from .planning.runtime_check import check_loading
from .planning.summary import summarize
from .planning.target_size import fit_to_size, parse_size
from .planning.widths import Selection
from .source.checkpoint import open_checkpoint
from .source.side_files import read_side_files, stop_token_note

if TYPE_CHECKING:
    from .verification import Verification

Location = str | Path
ROUNDINGS = ("search", "nearest", "calibrated")


def plan(
    source: Location,
    bits: int | str | Iterable[int] | None = None,
    policy: Location | Policy | None = None,
    *,
    target_size: str | int | None = None,
    family: Location | None = None,
    revision: str | None = None,
    runtime_check: bool = True,
) -> dict[str, Any]:
    """What `convert` would write, from headers alone: the same data as `orcasaq plan --json`."""
    planned = make_plan(source, bits, policy, target_size, family, revision)
    return summarize(_checked(planned, runtime_check))


def convert(
    source: Location,
    out: Location,
    bits: int | str | Iterable[int] | None = None,
    policy: Location | Policy | None = None,
    rounding: str = "search",
    *,
    target_size: str | int | None = None,
    family: Location | None = None,
    revision: str | None = None,
    runtime_check: bool = True,
    calib: Location | None = None,
    device: str = "auto",
    threads: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Write the builds, or finish an interrupted run. Returns the plan, with each build's `path`."""
    if rounding not in ROUNDINGS:
        raise OrcaError(f"rounding must be one of {', '.join(ROUNDINGS)}, not {rounding}")
    if calib and rounding != "calibrated":
        raise OrcaError("calibration text is used only by --rounding calibrated")
    if scheduler and rounding == "calibrated":
        raise OrcaError("calibrated rounding runs the model layer by layer, so it can't use a cluster")
    if threads is not None and threads < 1:
        raise OrcaError(f"threads must be at least 1, not {threads}")
    planned = make_plan(source, bits, policy, target_size, family, revision)
    with ThreadPoolExecutor(1) as pool:  # The runtime answers while numba starts up.
        checking = pool.submit(_checked, planned, runtime_check)
        from .build.job import build_folders, open_job
        from .build.run import local_workers, run_units
        from .build.units import make_routes

        planned = checking.result()
    if progress:
        print(printable("\n".join(planned.notes)), file=sys.stderr)
    folder, store, search = Path(out).expanduser(), planned.layout.source.store, rounding != "nearest"
    calibrator = None
    if rounding == "calibrated":
        with naming_extras():
            from firefly_bridge.calibrate import Calibrator
        calibrator = Calibrator(planned, calib, device)
    with ExitStack() as stack:
        if scheduler:
            with naming_extras():
                from .build.cluster import cluster_workers
            workers = stack.enter_context(cluster_workers(scheduler, store, search, folder))
        job = stack.enter_context(open_job(planned, folder, rounding, calibrator.description if calibrator else None))
        if not scheduler:  # Entered last, so the threads have stopped before the folder is unlocked.
            workers = stack.enter_context(local_workers(store, search, threads))
        if routes := make_routes(job.folders, search):
            run_units(job, routes, workers, progress, skip=calibrator.tensors if calibrator else ())
            if calibrator:
                calibrator.run(job, routes, progress)
    summary = summarize(planned)
    for build, path in zip(summary["builds"], build_folders(planned, folder).values()):
        build["path"] = str(path)
    return summary


def verify(build: Location, source: Location | None = None, *, revision: str | None = None) -> "list[Verification]":
    """Check a build, or each width in a folder. Raises OrcaError, listing the problems, unless all are sound."""
    from .verification import find_builds, verify_build

    results = [verify_build(folder, source, revision) for folder in find_builds(build)]
    if problems := [f"{result.build}: {problem}" for result in results for problem in result.problems]:
        rest = [f"and {len(problems) - 20} more"] if len(problems) > 20 else []
        raise OrcaError("\n  ".join(["verification failed:", *problems[:20], *rest]))
    return results


def make_plan(
    source: Location,
    bits: int | str | Iterable[int] | None = None,
    policy: Location | Policy | None = None,
    target_size: str | int | None = None,
    family: Location | None = None,
    revision: str | None = None,
) -> Plan:
    if target_size is not None and bits is not None:
        raise OrcaError("give either bits or a target size, not both")
    chosen = load_policy(policy or ("orcasaq" if target_size is None else "always-on"))
    bases, limit = _base_widths(bits, chosen), None if target_size is None else parse_size(target_size)
    checkpoint = open_checkpoint(source, revision)
    layout = Layout(checkpoint, find_family(checkpoint.config["model_type"], family))
    selection, side_files = Selection(layout, chosen), read_side_files(checkpoint)
    builds = (
        [Build.at(selection, base) for base in bases] if limit is None else [fit_to_size(selection, limit, side_files)]
    )
    if not any(entry.width for entry in builds[0].entries):
        raise OrcaError(f"nothing in {source} would be quantized by policy {chosen.name}")
    notes = [
        not layout.fp8 and "There is no FP8 marker to go by, so attention and MLP matrices were selected by role.",
        not (family or layout.family.built_in)
        and f"No family describes {checkpoint.config['model_type']}, so generic rules apply.",
        stop_token_note(checkpoint, side_files),
        layout.family.note,
        *(f"Dropped {some(names, 1)}: {reason}." for reason, names in layout.dropped.items()),
    ]
    return Plan(layout, tuple(builds), side_files, tuple(note for note in notes if note), layout.family.runtimes[0])


def _checked(planned: Plan, runtime_check: bool) -> Plan:
    runtime, note = check_loading(planned.builds) if runtime_check else (None, "Loading is unchecked, as asked.")
    return replace(planned, notes=(*planned.notes, note), runtime=runtime or planned.runtime)


def _base_widths(bits: int | str | Iterable[int] | None, policy: Policy) -> list[int]:
    if bits is None:
        return [policy.base_bits or 4]
    given = bits.replace(",", " ").split() if isinstance(bits, str) else bits if isinstance(bits, Iterable) else [bits]
    names = list(dict.fromkeys(map(str, given)))
    if not names or not set(names) <= set(map(str, BITS)):
        raise OrcaError(f"bits must be one or more of {', '.join(map(str, BITS))}, not {bits!r}")
    if policy.base_bits and names != [str(policy.base_bits)]:
        raise OrcaError(f"policy {policy.name} fixes its base width at {policy.base_bits} bits, so leave out --bits")
    return [int(name) for name in names]

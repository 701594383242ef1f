"""python -m tools.sweep [NAME ...]"""

import logging
import warnings
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import transformers
import typer

from . import recipes, tables
from .judging import check
from .replicas import Replica, architecture_replica, line_replica
from .tables import Result

_LINE_WIDTHS = [8, 4]
_ARCHITECTURE_WIDTHS = [8]


def sweep(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Architectures (laguna), release lines (laguna-nvfp4) or patterns ('laguna-*')."),
    ] = None,
    architectures: Annotated[bool, typer.Option("--architectures", help="Take every architecture.")] = False,
    lines: Annotated[bool, typer.Option("--lines", help="Take every release line.")] = False,
    bits: Annotated[list[int] | None, typer.Option(help="Repeatable. The default is 8, and 4 too for lines.")] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Encode the architectures in block FP8.")] = False,
    keep: Annotated[Path | None, typer.Option(help="Keep replicas and builds here, and reuse the replicas.")] = None,
    prove: Annotated[bool, typer.Option("--prove", help="Convert nothing: show the runtimes' own loads.")] = False,
    write_docs: Annotated[bool, typer.Option("--write-docs", help="Rewrite the tables in docs/families.md.")] = False,
) -> None:
    """Convert tiny replicas and judge the builds. With nothing picked, it takes all. Exits 0 if all are correct."""
    picked = _picked(names or [], architectures, lines)
    if write_docs and (prove or picked != _picked([], False, False)):
        raise typer.BadParameter("--write-docs needs the verdicts of the whole sweep")
    if write_docs and not tables.has_markers(tables.PAGE.read_text()):
        raise typer.BadParameter(f"{tables.PAGE} lacks <!-- sweep --> and <!-- /sweep -->")
    _quieten_libraries()

    with TemporaryDirectory() as scratch:
        replicas = (_replica(name, keep or Path(scratch), fp8) for name in picked)
        if prove:
            proven = [_show_proof(replica) for replica in replicas]
            raise typer.Exit(0 if all(proven) else 1)
        results = [_examine(replica, bits) for replica in replicas]

    counts = Counter(verdict.outcome for result in results for verdict in result.verdicts.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    if write_docs:
        of_lines = [result for result in results if _is_line(result.replica.name)]
        of_architectures = [result for result in results if not _is_line(result.replica.name)]
        tables.PAGE.write_text(tables.with_tables(tables.PAGE.read_text(), of_lines, of_architectures))
    raise typer.Exit(0 if all(result.is_correct for result in results) else 1)


def _picked(patterns: list[str], all_architectures: bool, all_lines: bool) -> list[str]:
    known = [*recipes.architectures(), *recipes.lines()]
    picked = {name for name in known if (all_lines if _is_line(name) else all_architectures)}
    for pattern in patterns:
        matches = {name for name in known if fnmatch(name, pattern)}
        if not matches:
            raise typer.BadParameter(f"{pattern} is none of {', '.join(known)}")
        picked |= matches
    return [name for name in known if name in picked] or known


def _is_line(name: str) -> bool:
    return name in recipes.lines()


def _replica(name: str, root: Path, fp8: bool) -> Replica:
    return line_replica(name, root) if _is_line(name) else architecture_replica(name, root, fp8=fp8)


def _examine(replica: Replica, widths: list[int] | None) -> Result:
    verdicts = {}
    for bits in widths or (_LINE_WIDTHS if _is_line(replica.name) else _ARCHITECTURE_WIDTHS):
        verdict = verdicts[bits] = check(replica, bits)
        print(f"{replica.name} at {bits} bits: {verdict.outcome}\n    {verdict.detail}", flush=True)
    return Result(replica, verdicts)


def _show_proof(replica: Replica) -> bool:
    evidence = replica.evidence
    print(f"{replica.name}: oracle {replica.recipe.oracle}, judged by {', '.join(evidence.judges) or 'nothing'}")
    for runtime, finding in evidence.controls.items():
        print(f"    {runtime} on the control: {finding}")
    for runtime in evidence.judges:
        print(f"    {runtime} on the source: {replica.own_load(runtime)}", flush=True)
    return bool(evidence.judges)


def _quieten_libraries() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()


if __name__ == "__main__":
    typer.run(sweep)

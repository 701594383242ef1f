"""Time conversions from a loopback server that has the Hub's redirects, limits and latency.

python -m tools.benchmark_hub WORK_FOLDER [--case main] [--gbit 1 --gbit 10] [--rounding nearest] [--verify]
"""

import os
import shutil
from pathlib import Path

import typer

from .benchmark import ORCASAQ, Command, prepare_source, run
from .loopback_hub import REPO, Limits, LoopbackHub, Request

LATENCY = 0.08
BYTES_IN_A_GIGABIT = 125e6


def main(
    work: Path,
    case: str = "main",
    gbit: list[float] | None = None,
    connection_mb: float = 25,
    rounding: str = "search",
    verify: bool = False,
) -> None:
    """The server shares this machine's cores."""
    source = prepare_source(work, case)
    out = work / f"out-{os.getpid()}"
    commands: dict[str, Command] = {}
    commands["convert"] = (*ORCASAQ, "convert", REPO, "-o", out, "--rounding", rounding)
    if verify:
        commands["verify --source"] = (*ORCASAQ, "verify", out, "--source", REPO)
    print("| Command | Gbit/s | Seconds | MB/s | Link filled | Resolves a shard | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    for speed in gbit or [1]:
        limits = Limits(LATENCY, link=speed * BYTES_IN_A_GIGABIT, connection=connection_mb * 1e6)
        for label, command in commands.items():
            print(f"| {label} | {speed:g} | {_measure(source, limits, command, work / 'hub-home')} |", flush=True)
        shutil.rmtree(out)


def _measure(source: Path, limits: Limits, command: Command, home: Path) -> str:
    with LoopbackHub(source, limits).serving() as hub:
        hub.listed_files()  # Hashes them now, and not while the command is timed.
        os.environ.update(hub.environment(home))
        seconds, peak = run(*command)
    shards = [path for path in source.iterdir() if path.suffix == ".safetensors"]
    size = sum(path.stat().st_size for path in shards)
    resolves = max(hub.requests[Request("resolve", path.name)] for path in shards)
    filled = size / seconds / limits.link
    return f"{seconds:.1f} | {size / seconds / 1e6:.0f} | {filled:.0%} | {resolves} | {peak / 1e6:.0f}"


if __name__ == "__main__":
    typer.run(main)

"""Time whole processes against mlx_lm.convert and cp, in one run.

python -m tools.benchmark WORK_FOLDER [--case main --case ...]
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import typer

CASES: dict[str, dict[str, Any]] = {
    "main": {"layers": 4, "experts": 40},
    "few-experts": {"layers": 4, "experts": 4},
    "tiny-experts": {"layers": 6, "experts": 512, "hidden": 512, "inner": 256},
    "huge-tensors": {"layers": 1, "experts": 2, "hidden": 8192, "inner": 28672},
    "mostly-passthrough": {"layers": 1, "experts": 4, "vocab": 131072},
    "bf16": {"layers": 2, "experts": 20, "fp8": False},
    "mxfp4": {"layers": 4, "experts": 74, "fp8": False, "expert_encoding": "mxfp4-compressed-tensors"},
    "nvfp4": {"layers": 4, "experts": 70, "fp8": False, "expert_encoding": "nvfp4-modelopt"},
    "int4": {"layers": 4, "experts": 70, "fp8": False, "expert_encoding": "int4"},
    "20gb": {"layers": 12, "experts": 68},
}


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int


def run(*command: object) -> Timing:
    os.sync()  # So that no command pays for the one before it.
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(map(str, command))}")
    return Timing(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))


def measure(source: Path, out: Path, repeats: int, peer: bool, every_width: bool) -> None:
    convert = (sys.executable, "-m", "orcasaq", "convert", source, "-o", out)
    nearest = (*convert, "--rounding", "nearest")
    commands = {
        "cp": ("cp", "-R", source, out),
        "nearest": nearest,
        "search": convert,
        "nearest 6,4,3,2": (*nearest, "--bits", "6,4,3,2"),
    }
    if "expert_encoding" in CASES[source.name]:  # At 4 bits, those that can be are copied.
        commands["nearest 3"] = (*nearest, "--bits", "3")
        commands["search 3"] = (*convert, "--bits", "3")
    if every_width:
        commands |= {f"nearest {bits}": (*nearest, "--bits", bits) for bits in "23568"}
        commands["nearest 2bit-lite"] = (*nearest, "--policy", "2bit-lite")
    rounds = [commands] * repeats
    if peer:
        rounds.append(
            {
                "mlx_lm.convert -q": (
                    sys.executable,
                    "-m",
                    "mlx_lm",
                    "convert",
                    "--hf-path",
                    source,
                    "--mlx-path",
                    out,
                    "-q",
                )
            }
        )
    timings: dict[str, list[Timing]] = {}
    for label, command in (item for each in rounds for item in each.items()):
        timings.setdefault(label, []).append(run(*command))
        shutil.rmtree(out)
    medians = {label: sorted(runs)[len(runs) // 2] for label, runs in timings.items()}
    size = sum(path.stat().st_size for path in source.iterdir())
    print(f"\n{source.name}: {size / 1e9:.2f} GB, {os.cpu_count()} cores, median of {repeats}\n")
    print("| Command | Seconds | MB/s | Times faster than mlx-lm | Time over cp | Peak MB |\n|---|---|---|---|---|---|")
    for label, (seconds, peak) in medians.items():
        lead = f"{medians['mlx_lm.convert -q'].seconds / seconds:.1f}" if peer else ""
        rate, lag = size / seconds / 1e6, seconds / medians["cp"].seconds
        print(f"| {label} | {seconds:.2f} | {rate:.0f} | {lead} | {lag:.2f} | {peak / 1e6:.0f} |", flush=True)


def prepare_source(work: Path, case: str) -> Path:
    """It is made on first use, and kept."""
    source = work / case
    if not source.exists():
        # In a process of its own, because children inherit this one's peak memory.
        make = f"from tools.synthetic import *; write_release(Path({str(source)!r}), **{CASES[case]})"
        subprocess.run([sys.executable, "-c", make], check=True)
    return source


def main(
    work: Path, case: list[str] | None = None, repeats: int = 3, peer: bool = True, every_width: bool = False
) -> None:
    for name in case or ["main"]:
        measure(prepare_source(work, name), work / f"out-{os.getpid()}", repeats, peer, every_width)


if __name__ == "__main__":
    typer.run(main)

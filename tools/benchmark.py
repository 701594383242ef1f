"""Time whole processes against mlx_lm.convert and cp, in one run.

python -m tools.benchmark WORK_FOLDER [--case main --case ...]
"""

import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import typer

CASES: dict[str, dict[str, Any]] = {
    "main": {"layers": 4, "experts": 40},
    "few-experts": {"layers": 4, "experts": 4},
    "tiny-experts": {"layers": 6, "experts": 512, "hidden": 512, "inner": 256},
    "large-experts": {"layers": 2, "experts": 22},  # As many bytes as tiny-experts.
    "huge-tensors": {"layers": 1, "experts": 2, "hidden": 8192, "inner": 28672},
    "mostly-passthrough": {"layers": 1, "experts": 4, "vocab": 131072},
    "bf16": {"layers": 2, "experts": 20, "fp8": False},
    "mxfp4": {"layers": 4, "experts": 74, "fp8": False, "expert_encoding": "mxfp4-compressed-tensors"},
    "nvfp4": {"layers": 4, "experts": 70, "fp8": False, "expert_encoding": "nvfp4-modelopt"},
    "int4": {"layers": 4, "experts": 70, "fp8": False, "expert_encoding": "int4"},
    "20gb": {"layers": 12, "experts": 68},
}
ORCASAQ = (sys.executable, "-m", "orcasaq")
PEER = "mlx_lm.convert -q"

Command = tuple[object, ...]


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


def conversions(source: Path, out: Path, every_width: bool) -> dict[str, Command]:
    convert = (*ORCASAQ, "convert", source, "-o", out)
    nearest = (*convert, "--rounding", "nearest")
    commands: dict[str, Command] = {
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
    return commands


def measure(source: Path, out: Path, repeats: int, peer: bool, every_width: bool) -> None:
    timings: dict[str, list[Timing]] = defaultdict(list)
    for _ in range(repeats):
        for label, command in conversions(source, out, every_width).items():
            timings[label].append(run(*command))
            written = size_of(out)
            shutil.rmtree(out)
            if label == "nearest 6,4,3,2":
                timings["dd of as many bytes"].append(write_zeros(out, written))
    if peer:
        timings[PEER].append(
            run(sys.executable, "-m", "mlx_lm", "convert", "--hf-path", source, "--mlx-path", out, "-q")
        )
        shutil.rmtree(out)
    medians = {label: sorted(runs)[len(runs) // 2] for label, runs in timings.items()}
    size = size_of(source)
    print(f"\n{source.name}: {size / 1e9:.2f} GB, {os.cpu_count()} cores, median of {repeats}\n")
    print("| Command | Seconds | MB/s | Times faster than mlx-lm | Time over cp | Peak MB |\n|---|---|---|---|---|---|")
    for label, (seconds, peak) in medians.items():
        lead = f"{medians[PEER].seconds / seconds:.1f}" if peer else ""
        rate = size / seconds / 1e6
        lag = seconds / medians["cp"].seconds
        print(f"| {label} | {seconds:.2f} | {rate:.0f} | {lead} | {lag:.2f} | {peak / 1e6:.0f} |", flush=True)


def measure_checks(source: Path, out: Path) -> None:
    """What is done with a finished build, each from the disk and not the page cache."""
    convert = (*ORCASAQ, "convert", source, "-o", out)
    built = run(*convert)
    commands: dict[str, Command] = {
        "cat of the build": ("cat", *out.iterdir()),
        "verify": (*ORCASAQ, "verify", out),
        "publish --dry-run": (*ORCASAQ, "publish", out, "--repo", "acme/model", "--dry-run"),
        "cat of the build and the source": ("cat", *out.iterdir(), *source.iterdir()),
        "convert, when it has finished": convert,
        "verify --source": (*ORCASAQ, "verify", out, "--source", source),
    }
    print(f"\n{source.name}: {size_of(source) / 1e9:.2f} GB, and a build of {size_of(out) / 1e9:.2f} GB\n")
    print("| Command | Seconds | Peak MB |\n|---|---|---|")
    print(f"| convert | {built.seconds:.1f} | {built.peak_bytes / 1e6:.0f} |")
    for label, command in commands.items():
        for path in [*out.iterdir(), *source.iterdir()]:
            drop_from_cache(path)
        seconds, peak = run(*command)
        print(f"| {label} | {seconds:.1f} | {peak / 1e6:.0f} |", flush=True)
    shutil.rmtree(out)


def drop_from_cache(path: Path) -> None:
    if hasattr(os, "posix_fadvise"):  # Not on macOS.
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_zeros(path: Path, nbytes: int) -> Timing:
    timing = run("dd", "if=/dev/zero", f"of={path}", f"bs={1 << 22}", f"count={nbytes >> 22}", "conv=fsync")
    path.unlink()
    return timing


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def prepare_source(work: Path, case: str) -> Path:
    """It is made on first use, and kept."""
    source = work / case
    if not source.exists():
        # In a process of its own, because children inherit this one's peak memory.
        make = f"from tools.synthetic import *; write_release(Path({str(source)!r}), **{CASES[case]})"
        subprocess.run([sys.executable, "-c", make], check=True)
    return source


def main(
    work: Path,
    case: list[str] | None = None,
    repeats: int = 3,
    peer: bool = True,
    every_width: bool = False,
    checks: bool = False,
) -> None:
    """With --checks, it times verify, publish --dry-run and a rerun instead."""
    out = work / f"out-{os.getpid()}"
    for name in case or ["main"]:
        source = prepare_source(work, name)
        if checks:
            measure_checks(source, out)
        else:
            measure(source, out, repeats, peer, every_width)


if __name__ == "__main__":
    typer.run(main)

from pathlib import Path
from typing import Annotated

from typer import Option

from ..artifact.naming import build_label
from . import options
from .output import say, size


def convert(
    source: options.Source,
    out: Annotated[
        Path, Option("--out", "-o", help="The build's folder. Several widths go in OUT/6bit, OUT/4bit, ...")
    ],
    bits: options.Bits = None,
    policy: options.Policy = None,
    rounding: Annotated[str, Option(help="search (needs no data), nearest (as mx.quantize) or calibrated.")] = "search",
    target_size: options.TargetSize = None,
    family: options.Family = None,
    revision: options.Revision = None,
    runtime_check: options.RuntimeCheck = True,
    calib: options.Calib = None,
    device: options.Device = "auto",
    threads: Annotated[int | None, Option(help="[default: one a core, or 8 for a Hub source]")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this dask.distributed cluster.")] = None,
) -> None:
    """Write MLX builds. After an interruption, the same command carries on."""
    from .. import api

    summary = api.convert(
        source,
        out,
        bits,
        policy,
        rounding,
        target_size=target_size,
        family=family,
        revision=revision,
        runtime_check=runtime_check,
        calib=calib,
        device=device,
        threads=threads,
        scheduler=scheduler,
    )
    for build in summary["builds"]:
        say(f"{build['path']}: {build_label(build['bits'])}, policy {build['policy']}, {size(build['tensor_bytes'])}")

from pathlib import Path
from typing import Annotated

from typer import Option

from ..artifact.naming import build_label
from ..errors import size_text
from . import options
from .output import print_json, say


def convert(
    source: options.Source,
    out: Annotated[Path, Option("--out", "-o", help="The build's folder. Several go in OUT/4bit, OUT/mac128, ...")],
    bits: options.Bits = None,
    policy: options.Policy = None,
    rounding: Annotated[str, Option(help="search (needs no data), nearest (as mx.quantize) or calibrated.")] = "search",
    mac: options.Mac = None,
    target_size: options.TargetSize = None,
    context: options.Context = None,
    group_size: options.GroupSize = None,
    mode: options.Mode = None,
    dtype: options.BuildDtype = None,
    mtp: options.Mtp = True,
    family: options.Family = None,
    revision: options.Revision = None,
    runtime_check: options.RuntimeCheck = True,
    force: Annotated[bool, Option("--force", help="Replace a different build of ours, or job.")] = False,
    calib: options.Calib = None,
    max_tokens: Annotated[int | None, Option(help="The most calibration text to use.  [default: 32768]")] = None,
    window: Annotated[int | None, Option(help="Tokens that calibration sees together.  [default: 512]")] = None,
    device: options.Device = "auto",
    threads: Annotated[int | None, Option(help="[default: one a core, or 8 for a Hub source]")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this dask.distributed cluster.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write MLX builds. After an interruption, the same command carries on."""
    from .. import api

    summary = api.convert(
        source,
        out,
        bits,
        policy,
        rounding,
        mac=mac,
        target_size=target_size,
        context=context,
        group_size=group_size,
        mode=mode,
        dtype=dtype,
        mtp=mtp,
        family=family,
        revision=revision,
        runtime_check=runtime_check,
        force=force,
        calib=calib,
        max_tokens=max_tokens,
        window=window,
        device=device,
        threads=threads,
        scheduler=scheduler,
    )
    if as_json:
        print_json(summary)
        return
    for build in summary["builds"]:
        label = build_label(build["name"])
        say(f"{build['path']}: {label}, policy {build['policy']}, {size_text(build['tensor_bytes'])}")

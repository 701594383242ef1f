from pathlib import Path
from typing import Annotated

from typer import Option

from ..artifact.naming import AUDIT_PAGE, build_label
from ..errors import size_text
from . import options
from .output import print_json, say


def convert(
    source: options.Source,
    out: Annotated[Path, Option("--out", "-o", help="The build's folder. Several go in OUT/4bit, OUT/mac128, ...")],
    bits: options.Bits = None,
    policy: options.Policy = None,
    rounding: Annotated[
        str | None, Option(help="search (the default), nearest (as mx.quantize) or calibrated.")
    ] = None,
    best: Annotated[bool, Option("--best", help="Audit, fit the widths, calibrate and evaluate.")] = False,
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
    force: Annotated[bool, Option("--force", help="Replace a different build of ours, job or audit.")] = False,
    calib: options.Calib = None,
    text: options.Text = None,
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
        best=best,
        force=force,
        calib=calib,
        text=text,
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
        if figures := build.get("evaluation"):
            say(
                f"  KL {figures['kl_mean']:.4f}, perplexity {figures['perplexity_change']:+.1%}, top-1 agreement "
                f"{figures['top1']:.1%}. The audit is {Path(build['path'], AUDIT_PAGE)}"
            )

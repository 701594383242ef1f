"""`orcasaq audit`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..defaults import AUDIT_TOKENS, AUDIT_WINDOW
from ..errors import size_text, some
from . import options
from .output import print_table, say


def audit(
    source: options.Source,
    out: Annotated[Path, Option("--out", "-o", help="The folder for the policies and the reports.")],
    bits: options.Bits = None,
    policy: options.Policy = None,
    rounding: Annotated[str, Option(help="search or nearest.")] = "search",
    calib: options.Calib = None,
    text: options.Text = None,
    mac: options.Mac = None,
    target_size: options.TargetSize = None,
    context: options.Context = None,
    scheme: Annotated[str | None, Option(help="Measure a torchao kernel instead: w8a8, int8wo or int4wo.")] = None,
    max_tokens: Annotated[int, Option(help="Calibration tokens for each unit.")] = AUDIT_TOKENS,
    window: options.Window = AUDIT_WINDOW,
    max_measurements: Annotated[int, Option(min=0, help="Merge layers to stay within this; 0 is no limit.")] = 0,
    family: options.Family = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
) -> None:
    """Test the role policy against measured sensitivity, and fit a better one."""
    from firefly_bridge import audit

    report = audit(
        source,
        out,
        bits,
        policy,
        rounding,
        calib=calib,
        text=text,
        mac=mac,
        target_size=target_size,
        context=context,
        scheme=scheme,
        max_tokens=max_tokens,
        window=window,
        max_measurements=max_measurements,
        family=family,
        revision=revision,
        device=device,
        dtype=dtype,
    )
    _print_findings(report)
    say(f"Open {out / 'report.html'}. To build:")
    for build in report["builds"]:
        command = ["orcasaq", "convert", source, "-o", f"OUT/{build['name']}", "--policy", str(out / build["file"])]
        command += _target_of(build["name"], context)
        if family:
            command += ["--family", str(family)]
        if revision:
            command += ["--revision", revision]
        say(f"  {shlex.join([*command, '--rounding', rounding])}")


def _target_of(name: str, context: str | None) -> list[str]:
    """The options that give a build this name. Its policy fixes its widths."""
    if name.endswith("bit"):
        return []
    if name.startswith("mac"):
        return ["--mac", name.removeprefix("mac"), *(["--context", context] if context else [])]
    return ["--target-size", name]


def _print_findings(report: dict[str, Any]) -> None:
    for warning in report["warnings"]:
        say(f"Warning: {warning}")
    verdicts = [(row["claim"], row["verdict"], row["reason"]) for row in report["verdicts"]]
    print_table(("Claim", "Verdict", "Evidence"), verdicts)
    if report["frontier"]:
        print_table(("For", "Policy", "Base", "Size", "KL"), map(_policy_cells, report["frontier"]))
    if report["skipped"]:
        modules = [row["module"] for row in report["skipped"]]
        say(f"Not measured, with reasons in the report: {some(modules)}")
    for build in report["builds"]:
        say(build["conclusion"])


def _policy_cells(row: dict[str, Any]) -> tuple[object, ...]:
    return row["build"], row["policy"], row["bits"], size_text(row["tensor_bytes"]), f"{row['kl']:.4f}"

from typing import Any

from ..errors import some
from . import options
from .output import print_json, print_table, say, size


def plan(
    source: options.Source,
    bits: options.Bits = None,
    policy: options.Policy = None,
    target_size: options.TargetSize = None,
    family: options.Family = None,
    revision: options.Revision = None,
    runtime_check: options.RuntimeCheck = True,
    as_json: options.AsJson = False,
) -> None:
    """Show what convert would write, from headers alone."""
    from .. import api

    summary = api.plan(
        source,
        bits,
        policy,
        target_size=target_size,
        family=family,
        revision=revision,
        runtime_check=runtime_check,
    )
    if as_json:
        print_json(summary)
        return
    say(f"{summary['source']}: {summary['model_type']}, {size(summary['source_bytes'])}")
    for build in summary["builds"]:
        _print_build(build)
    say()
    for note in summary["notes"]:
        say(note)


def _print_build(build: dict[str, Any]) -> None:
    say(f"\n{build['bits']}-bit, policy {build['policy']}")
    rows = [
        (
            role["role"],
            f"{role['tensors']:,}",
            role["bits"] or "float",
            role["group_size"] or "",
            size(role["bytes"]),
        )
        for role in build["roles"]
    ]
    print_table(("Role", "Source tensors", "Bits", "Group", "Size"), rows)
    fitting = ", ".join(map(str, build["fits_mac_memory_gb"]))
    say(f"Total: {size(build['tensor_bytes'])} ({build['tensor_bytes']:,} bytes)")
    say(f"Source tensors quantized: {build['quantized_source_tensors']:,}")
    say(f"Bits a weight: {build['bits_per_weight']:.2f} overall, {build['quantized_bits_per_weight']:.2f} if quantized")
    say(f"Read per token: {size(build['bytes_per_token'])}")
    say(f"Fits Macs with: {fitting} GB" if fitting else "Fits no single Mac")
    for remark in build["remarks"]:
        say(f"Left as {remark['outcome']}, {size(remark['bytes'])}: {remark['reason']} ({some(remark['tensors'], 1)})")

from typing import TYPE_CHECKING

from ..artifact.naming import build_label
from ..errors import some
from . import options
from .output import print_json, print_table, say, size

if TYPE_CHECKING:
    from ..results import PlannedBuild, PlanSummary, RoleSummary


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
    from ..results import PlanSummary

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
    _print_plan(PlanSummary.model_validate(summary))


def _print_plan(summary: "PlanSummary") -> None:
    say(f"{summary.source}: {summary.model_type}, {size(summary.source_bytes)}")
    for build in summary.builds:
        _print_build(build)
    say()
    for note in summary.notes:
        say(note)


def _print_build(build: "PlannedBuild") -> None:
    say(f"\n{build_label(build.bits)}, policy {build.policy}")
    print_table(("Role", "Source tensors", "Bits", "Group", "How", "Size"), map(_role_row, build.roles))
    say(f"Total: {size(build.tensor_bytes)} ({build.tensor_bytes:,} bytes)")
    say(f"Source tensors quantized: {build.quantized_source_tensors:,}")
    say(f"Bits a weight: {build.bits_per_weight:.2f} overall, {build.quantized_bits_per_weight:.2f} if quantized")
    say(f"Read per token: {size(build.bytes_per_token)}")
    macs = ", ".join(map(str, build.fits_mac_memory_gb))
    say(f"Fits Macs with: {macs} GB" if macs else "Fits no single Mac")
    for remark in build.remarks:
        outcome = "Rounded" if remark.outcome == "rounded" else f"Left as {remark.outcome}"
        say(f"{outcome}, {size(remark.bytes)}: {remark.reason} ({some(remark.tensors, 1)})")


def _role_row(role: "RoleSummary") -> tuple[object, ...]:
    how = ""
    if role.mode:
        how = f"{'copied as' if role.copied else 'rounded to'} {role.mode}"
    return role.role, f"{role.tensors:,}", role.bits or "float", role.group_size or "", how, size(role.bytes)

from itertools import zip_longest
from math import ceil
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..artifact.naming import build_label
from ..errors import size_text, some
from . import options
from .output import print_json, print_table, say

if TYPE_CHECKING:
    from ..results import PlannedBuild, PlanSummary, RoleSummary


def plan(
    source: options.Source,
    bits: options.Bits = None,
    policy: options.Policy = None,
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
    roles: Annotated[bool, Option("--roles", help="Show each role's widths for several builds too.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show what convert would write, from headers alone."""
    from .. import api
    from ..results import PlanSummary

    summary = api.plan(
        source,
        bits,
        policy,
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
    )
    if as_json:
        print_json(summary)
        return
    _print_plan(PlanSummary.model_validate(summary), roles)


def _print_plan(summary: PlanSummary, roles: bool) -> None:
    say(f"{summary.source}: {summary.model_type}, {size_text(summary.source_bytes)}")
    rows = []
    for build, alternative in zip_longest(summary.builds, summary.alternatives):
        rows.append(_build_row(build))
        if alternative:
            rows.append(_build_row(alternative))
    print_table(("Build", "Policy", "Size", "Bits a weight", "Read a token", "Cache", "Smallest Mac", "Speed"), rows)
    say(f"The cache is for {summary.builds[0].context:,} tokens. Speed is a bound, from memory bandwidth alone.")
    if summary.alternatives:
        say(f"convert writes the {summary.builds[0].policy} rows. For the others, add --policy balanced.")
    if roles or len(summary.builds) == 1:
        for build in summary.builds:
            _print_roles(build)
    say()
    for note in summary.notes:
        say(note)


def _build_row(build: PlannedBuild) -> tuple[str, ...]:
    bound = build.speed_bound
    return (
        build_label(build.name),
        build.policy,
        size_text(build.tensor_bytes),
        f"{build.bits_per_weight:.2f}",
        size_text(build.bytes_per_token),
        size_text(build.cache_bytes or 0),
        f"{build.fits_mac_memory_gb[0]} GB" if build.fits_mac_memory_gb else "none",
        f"under {ceil(bound.tokens_per_second):,} tokens/s on {bound.chip}" if bound else "",
    )


def _print_roles(build: PlannedBuild) -> None:
    say(f"\n{build_label(build.name)}, policy {build.policy}")
    print_table(("Role", "Source tensors", "Bits", "Group", "How", "Size"), map(_role_row, build.roles))
    say(f"Total: {size_text(build.tensor_bytes)} ({build.tensor_bytes:,} bytes)")
    say(f"Source tensors quantized: {build.quantized_source_tensors:,}, at {build.quantized_bits_per_weight:.2f} bits")
    for remark in build.remarks:
        outcome = "Rounded" if remark.outcome == "rounded" else f"Left as {remark.outcome}"
        say(f"{outcome}, {size_text(remark.bytes)}: {remark.reason} ({some(remark.tensors, 1)})")


def _role_row(role: RoleSummary) -> tuple[object, ...]:
    how = ""
    if role.mode:
        how = f"{'copied as' if role.copied else 'rounded to'} {role.mode}"
    return role.role, f"{role.tensors:,}", role.bits or "float", role.group_size or "", how, size_text(role.bytes)

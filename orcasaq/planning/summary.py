"""What a plan comes to, for tables, JSON and model cards."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..artifact.evaluation import COLLAPSED_KL
from ..artifact.naming import mac_name
from ..formats.quant import Quant
from ..results import BuildSummary, Dropped, PlannedBuild, PlanSummary, Remark, RoleSummary, SpeedBound, WrittenBuild
from ..rounding.methods import Repack
from .cache import Cache
from .entries import Entry
from .macs import macs_with_room
from .plan import Build, Plan
from .selection import NOT_COPIED
from .sensitivity import Sensitivity


def summarize(plan: Plan, folders: dict[str, Path] | None = None) -> PlanSummary:
    """`folders` says where each build was written, by name."""
    builds = []
    for build in plan.builds:
        planned = _planned(build, plan.cache)
        builds.append(WrittenBuild(**dict(planned), path=str(folders[build.name])) if folders else planned)
    source = plan.layout.source
    return PlanSummary(
        source=source.store.name,
        revision=source.store.revision,
        model_type=source.config["model_type"],
        source_bytes=source.nbytes,
        builds=builds,
        alternatives=[_planned(build, plan.cache) for build in plan.alternatives],
        dropped=[Dropped(reason=reason, tensors=names) for reason, names in plan.layout.dropped.items()],
        notes=[*plan.notes, *plan.warnings],
    )


def summarize_build(build: Build, cache: Cache) -> BuildSummary:
    quantized = [entry for entry in build.entries if entry.quant]
    return BuildSummary(
        bits=build.bits,
        policy=build.policy.name,
        tensor_bytes=build.tensor_bytes,
        loaded_bytes=build.loaded_bytes,
        quantized_source_tensors=len(_sources(quantized)),
        bits_per_weight=_bits_per_weight(build.entries),
        quantized_bits_per_weight=_bits_per_weight(quantized),
        bytes_per_token=_bytes_per_token(build),
        context=cache.context,
        cache_bytes=cache.nbytes,
        fits_mac_memory_gb=[mac.memory_gb for mac in macs_with_room(build.loaded_bytes, cache.nbytes)],
        memory_note=build.layout.family.memory_note,
        family_note=build.layout.family.note,
        likely_poor=not build.rounding.needs_data and is_likely_poor(build),
        roles=_roles(build),
    )


def is_likely_poor(build: Build) -> bool:
    """If it is rounded without data."""
    return Sensitivity(build.layout).expected_kl(build.loaded) > COLLAPSED_KL


def _planned(build: Build, cache: Cache) -> PlannedBuild:
    summary = summarize_build(build, cache)
    macs = macs_with_room(build.loaded_bytes, cache.nbytes)
    bound = None
    if macs:
        # The Mac that it was made for, although a small model may fit a smaller one.
        mac = next((mac for mac in macs if mac_name(mac.memory_gb) == build.name), macs[0])
        speed = round(mac.bandwidth / max(1, summary.bytes_per_token), 1)
        bound = SpeedBound(chip=mac.chip, tokens_per_second=speed)
    return PlannedBuild(
        **dict(summary), name=build.name, speed_bound=bound, remarks=_remarks(build), quantization=build.quantization
    )


def _nbytes(entries: Sequence[Entry]) -> int:
    return sum(entry.nbytes for entry in entries)


def _sources(entries: Sequence[Entry]) -> list[str]:
    names: dict[str, None] = {}
    for entry in entries:
        names |= dict.fromkeys(entry.tensor.sources)
    return list(names)


def _bits_per_weight(entries: Sequence[Entry]) -> float:
    weights = sum(entry.tensor.size for entry in entries)
    return round(8 * _nbytes(entries) / max(1, weights), 3)


def _bytes_per_token(build: Build) -> int:
    active_experts = build.layout.source.active_experts
    total = 0.0
    for entry in build.loaded:
        tensor = entry.tensor
        if tensor.role == "vision" or (tensor.role == "embedding" and tensor is not build.layout.head):
            continue
        share = 1.0
        if tensor.role == "routed" and active_experts and tensor.size:
            experts = tensor.shape[0] if len(tensor.shape) != 2 else build.layout.source.expert_count
            share = min(1, active_experts / (experts or active_experts))
        total += share * entry.nbytes
    return round(total)


def _roles(build: Build) -> list[RoleSummary]:
    groups: dict[tuple[str, Quant | None, bool], list[Entry]] = defaultdict(list)
    for entry in build.entries:
        role = "mtp" if build.layout.is_mtp(entry.tensor.name) else entry.tensor.fine_role
        groups[role, entry.quant, isinstance(entry.action, Repack)].append(entry)
    rows = []
    for (role, quant, copied), entries in groups.items():
        row = RoleSummary(
            role=role,
            bits=quant.bits if quant else None,
            group_size=quant.group_size if quant else None,
            tensors=len(_sources(entries)),
            bytes=_nbytes(entries),
            mode=quant.mode if quant else None,
            copied=copied,
        )
        rows.append(row)
    return sorted(rows, key=lambda row: (row.bits is None, row.role, row.bits, row.group_size))


def _remarks(build: Build) -> list[Remark]:
    groups = defaultdict(list)
    for entry in build.entries:
        if entry.remark:
            groups[_outcome(entry), entry.remark].append(entry)
    remarks = []
    for (outcome, reason), entries in groups.items():
        remarks.append(Remark(outcome=outcome, reason=reason, bytes=_nbytes(entries), tensors=_sources(entries)))
    return remarks


def _outcome(entry: Entry) -> str:
    if entry.quant is None:
        return "float"
    return "rounded" if entry.remark.startswith(NOT_COPIED) else f"groups of {entry.quant.group_size}"

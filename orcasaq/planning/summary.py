"""What a plan comes to, for tables, JSON and model cards."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..formats.quant import Quant
from ..results import BuildSummary, Dropped, PlannedBuild, PlanSummary, Remark, RoleSummary, WrittenBuild
from ..rounding.methods import Repack
from .entries import Entry
from .plan import Build, Plan
from .selection import NOT_COPIED

MAC_MEMORY_GB = (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)
WORKING_BYTES = 2 << 30  # Left for the KV cache and activations.


def summarize(plan: Plan, folders: dict[str, Path] | None = None) -> PlanSummary:
    """`folders` says where each build was written, by name."""
    builds = []
    for build in plan.builds:
        planned = PlannedBuild(**dict(summarize_build(build)), remarks=_remarks(build), quantization=build.quantization)
        builds.append(WrittenBuild(**dict(planned), path=str(folders[build.name])) if folders else planned)
    source = plan.layout.source
    return PlanSummary(
        source=source.store.name,
        revision=source.store.revision,
        model_type=source.config["model_type"],
        source_bytes=source.nbytes,
        builds=builds,
        dropped=[Dropped(reason=reason, tensors=names) for reason, names in plan.layout.dropped.items()],
        notes=[*plan.notes, *plan.warnings],
    )


def summarize_build(build: Build) -> BuildSummary:
    quantized = [entry for entry in build.entries if entry.quant]
    loaded = [entry for entry in build.entries if not build.layout.is_mtp(entry.tensor.name)]
    needed = _nbytes(loaded) + WORKING_BYTES
    return BuildSummary(
        bits=build.bits,
        policy=build.policy.name,
        tensor_bytes=build.tensor_bytes,
        quantized_source_tensors=len(_sources(quantized)),
        bits_per_weight=_bits_per_weight(build.entries),
        quantized_bits_per_weight=_bits_per_weight(quantized),
        bytes_per_token=_bytes_per_token(build, loaded),
        fits_mac_memory_gb=[gb for gb in MAC_MEMORY_GB if needed <= _gpu_bytes(gb)],
        roles=_roles(build),
    )


def _gpu_bytes(memory_gb: int) -> float:
    """By default macOS lets the GPU use two thirds of memory up to 36 GB, and three quarters above."""
    share = 2 / 3 if memory_gb <= 36 else 3 / 4
    return (memory_gb << 30) * share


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


def _bytes_per_token(build: Build, loaded: list[Entry]) -> int:
    active_experts = build.layout.source.setting("num_experts_per_tok", "moe_topk", "moe_top_k", "moe_k", "top_k")
    has_head = any(entry.tensor.role == "head" for entry in build.entries)
    total = 0.0
    for entry in loaded:
        tensor = entry.tensor
        if tensor.role == "vision" or (tensor.role == "embedding" and has_head):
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
        groups[entry.tensor.fine_role, entry.quant, isinstance(entry.action, Repack)].append(entry)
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

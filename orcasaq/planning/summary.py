"""What a plan comes to, as plain data for tables, JSON and model cards."""

from collections import defaultdict
from typing import Any

from .plan import Build, Plan
from .widths import Entry

MAC_MEMORY_GB = (8, 16, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)
WORKING_BYTES = 2 << 30  # Left for the KV cache and activations.


def summarize(plan: Plan) -> dict[str, Any]:
    source = plan.layout.source
    return {
        "source": source.store.name,
        "revision": source.store.revision,
        "model_type": source.config["model_type"],
        "source_bytes": sum(tensor.nbytes for tensor in source.tensors.values()),
        "builds": [
            summarize_build(build) | {"remarks": _remarks(build), "quantization": build.quantization}
            for build in plan.builds
        ],
        "dropped": [{"reason": reason, "tensors": names} for reason, names in plan.layout.dropped.items()],
        "notes": list(plan.notes),
    }


def summarize_build(build: Build) -> dict[str, Any]:
    quantized = [entry for entry in build.entries if entry.width]
    loaded = [entry for entry in build.entries if not build.layout.is_mtp(entry.tensor.name)]
    needed = sum(entry.nbytes for entry in loaded) + WORKING_BYTES
    return {
        "bits": build.bits,
        "policy": build.policy.name,
        "tensor_bytes": build.tensor_bytes,
        "quantized_source_tensors": len(_sources(quantized)),
        "bits_per_weight": _bits_per_weight(list(build.entries)),
        "quantized_bits_per_weight": _bits_per_weight(quantized),
        "bytes_per_token": round(sum(entry.nbytes * _share_read(build, entry) for entry in loaded)),
        # By default macOS lets the GPU use two thirds of memory up to 36 GB, and three quarters above.
        "fits_mac_memory_gb": [gb for gb in MAC_MEMORY_GB if needed <= (gb << 30) * (2 / 3 if gb <= 36 else 3 / 4)],
        "roles": _roles(build),
    }


def _sources(entries: list[Entry]) -> list[str]:
    return list(dict.fromkeys(name for entry in entries for name in entry.tensor.sources))


def _bits_per_weight(entries: list[Entry]) -> float:
    return round(8 * sum(entry.nbytes for entry in entries) / max(1, sum(entry.tensor.size for entry in entries)), 3)


def _share_read(build: Build, entry: Entry) -> float:
    tensor = entry.tensor
    if tensor.role == "routed":
        active = build.layout.source.setting("num_experts_per_tok", "moe_topk", "moe_top_k", "moe_k", "top_k")
        return min(1, (active or tensor.shape[0]) / max(1, tensor.shape[0]))
    if tensor.role == "embedding":
        return float(not any(other.role == "head" for other in build.layout.tensors))
    return float(tensor.role != "vision")


def _roles(build: Build) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for entry in build.entries:
        groups[entry.width is None, entry.tensor.unit, entry.width or (None, None)].append(entry)
    return [
        {
            "role": unit,
            "bits": bits,
            "group_size": size,
            "tensors": len(_sources(entries)),
            "bytes": sum(entry.nbytes for entry in entries),
        }
        for (_, unit, (bits, size)), entries in sorted(groups.items(), key=lambda item: item[0])
    ]


def _remarks(build: Build) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for entry in build.entries:
        if entry.remark:
            groups[f"groups of {entry.width.group_size}" if entry.width else "float", entry.remark].append(entry)
    return [
        {
            "outcome": outcome,
            "reason": reason,
            "bytes": sum(entry.nbytes for entry in entries),
            "tensors": _sources(entries),
        }
        for (outcome, reason), entries in groups.items()
    ]

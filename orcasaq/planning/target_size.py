"""The best build under a size, from role priority alone."""

import re

from ..errors import OrcaError
from ..formats import BITS, Width
from .layout import Tensor
from .plan import Build
from .widths import Selection, fused_groups

_PRIORITY = ("attention", "other", "shared", "dense", "routed.down", "routed.gate_up")


def parse_size(size: str | int) -> int:
    """Bytes from 96GB, 1.5 TB or 90GiB. GB is decimal, as the Hub and Finder count."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *(?:([KMGT])(I?)B?|B)?", str(size).strip().upper())
    if not match:
        raise OrcaError(f"{size!r} is not a size such as 96GB or 90GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def overhead(build: Build, side_files: dict[str, bytes]) -> int:
    """An upper estimate of a build's bytes outside its tensors: headers, index, config, manifest, tokenizer."""
    return (
        sum(map(len, side_files.values()))
        + 5 * sum(len(shard.header) for shard in build.shards)
        + 2 * len(str(build.config))
        + 4096
    )


def fit_to_size(selection: Selection, limit: int, side_files: dict[str, bytes]) -> Build:
    """Take the widest base that fits, then raise modules to the next base, most important first."""
    policy = selection.policy
    ladder = [Build.at(selection, bits) for bits in ([policy.base_bits] if policy.base_bits else BITS)]
    extra = overhead(ladder[0], side_files)
    fitting = [rung for rung, build in enumerate(ladder) if build.tensor_bytes + extra <= limit]
    if not fitting:
        raise OrcaError(
            f"no {policy.name} build fits in {limit:,} bytes: the smallest needs {ladder[0].tensor_bytes + extra:,}"
            + ("" if policy.base_bits else "; policy 2bit-lite is smaller")
        )
    build, *wider = ladder[fitting[-1] :]
    if not wider:
        return build
    spare = limit - extra - build.tensor_bytes
    raised: dict[Tensor, Width] = {}
    now = {entry.tensor: entry for entry in build.entries}
    groups = fused_groups(selection.layout, wider[0].entries).values()
    for group in sorted(
        groups, key=lambda group: (selection.layout.is_mtp(group[0].tensor.name), _rank(group[0].tensor.unit))
    ):
        cost = sum(entry.nbytes - now[entry.tensor].nbytes for entry in group)
        if 0 < cost <= spare:
            spare -= cost
            raised |= {entry.tensor: entry.width for entry in group if entry.width}
    sized = policy.with_widths(
        raised, build.bits, f"{policy.name}-sized", f"{policy.name}, filled up to {limit:,} bytes."
    )
    return Build.at(Selection(selection.layout, sized), build.bits)


def _rank(unit: str) -> int:
    return next((rank for rank, prefix in enumerate(_PRIORITY) if unit.startswith(prefix)), 0)

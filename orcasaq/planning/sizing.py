"""The best build under a size, from role priority alone."""

import re

from ..errors import OrcaError
from ..formats.quant import BITS, Quant
from ..rounding.methods import Rounding
from .entries import Entry, fused_groups
from .plan import Build
from .selection import Selection
from .tensors import ModelTensor

_SIZE = re.compile(r"(?P<number>\d{1,18}(\.\d*)?) *((?P<prefix>[KMGT])(?P<binary>I?)B?|B)?")
_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}
_PRIORITY = ("attention", "other", "shared", "dense", "routed.down", "routed.gate_up")


def parse_size(size: str | int) -> int:
    """Bytes from 96GB, 1.5 TB or 90GiB. GB is decimal, as the Hub and Finder count."""
    match = _SIZE.fullmatch(str(size).strip().upper())
    if not match:
        raise OrcaError(f"{size!r} is not a size such as 96GB or 90GiB")
    thousand = 1024 if match["binary"] else 1000
    return int(float(match["number"]) * thousand ** _POWERS[match["prefix"]])


def overhead(build: Build, side_files: dict[str, bytes]) -> int:
    """An upper estimate of a build's bytes outside its tensors."""
    copied = sum(map(len, side_files.values()))
    # The index, the manifest and a sized policy name each tensor again.
    listings = 5 * sum(len(shard.header) for shard in build.shards)
    return copied + listings + 2 * len(str(build.config)) + 4096


def fit_to_size(selection: Selection, rounding: Rounding, limit: int, side_files: dict[str, bytes]) -> Build:
    """Take the widest base that fits, then raise modules to the next base, most important first."""
    policy = selection.policy
    bases = [policy.base_bits] if policy.base_bits else BITS
    ladder = [Build.at(selection, base, rounding) for base in bases]
    extra = overhead(ladder[0], side_files)
    fitting = [build for build in ladder if build.tensor_bytes + extra <= limit]
    if not fitting:
        advice = "" if policy.base_bits else "; policy 2bit-lite is smaller"
        smallest = ladder[0].tensor_bytes + extra
        raise OrcaError(f"no {policy.name} build fits in {limit:,} bytes: the smallest needs {smallest:,}{advice}")
    build = fitting[-1]
    if build is ladder[-1]:  # Copies are never widened, so a narrower base may give the same, under a truer name.
        return next(each for each in ladder if each.entries == build.entries)
    wider = ladder[ladder.index(build) + 1]
    raised = _raise_within(limit - extra - build.tensor_bytes, build, wider)
    description = f"{policy.name}, filled up to {limit:,} bytes."
    sized = policy.with_quants(raised, build.bits, f"{policy.name}-sized", description)
    return Build.at(Selection(selection.layout, sized), build.bits, rounding)


def _raise_within(spare_bytes: int, build: Build, wider: Build) -> dict[ModelTensor, Quant]:
    def priority(siblings: list[Entry]) -> tuple[bool, int]:
        tensor = siblings[0].tensor
        ranks = [rank for rank, prefix in enumerate(_PRIORITY) if tensor.fine_role.startswith(prefix)]
        return build.layout.is_mtp(tensor.name), min(ranks, default=0)

    bytes_now = {entry.tensor: entry.nbytes for entry in build.entries}
    raised: dict[ModelTensor, Quant] = {}
    for siblings in sorted(fused_groups(build.layout, wider.entries).values(), key=priority):
        cost = sum(entry.nbytes - bytes_now[entry.tensor] for entry in siblings)
        if 0 < cost <= spare_bytes:
            spare_bytes -= cost
            raised |= {entry.tensor: entry.quant for entry in siblings if entry.quant}
    return raised

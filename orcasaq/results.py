"""What the verbs report. The Python functions and `--json` give these as plain data, by `model_dump`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .documents import Record


class RoleSummary(Record):
    """The tensors of one role that share a format. `bits` and `group_size` are None if they stay float."""

    role: str
    bits: int | None
    group_size: int | None
    tensors: int  # Counted as the source has them.
    bytes: int
    mode: str | None = None  # None if they stay float, and in manifests of format 1.
    copied: bool = False  # From a quantized release, with no error.


class Remark(Record):
    """Tensors that stay float, have smaller groups than the policy asks for, or couldn't be copied."""

    outcome: str
    reason: str
    bytes: int
    tensors: list[str]


class BuildSummary(Record):
    """A build's figures, which its manifest keeps too. docs/convert.md explains each."""

    bits: int
    policy: str
    tensor_bytes: int
    quantized_source_tensors: int
    bits_per_weight: float
    quantized_bits_per_weight: float
    bytes_per_token: int
    fits_mac_memory_gb: list[int]
    roles: list[RoleSummary]
    # Manifests of format 1 lack the rest.
    loaded_bytes: int | None = None
    context: int | None = None
    cache_bytes: int | None = None
    memory_note: str | None = None  # The family's.
    family_note: str | None = None  # What else those who run it should know.
    likely_poor: bool = False


class SpeedBound(Record):
    """The decoding speed that one chip's memory bandwidth allows. No run reaches it."""

    chip: str
    tokens_per_second: float


class PlannedBuild(BuildSummary):
    name: str
    speed_bound: SpeedBound | None  # None if it fits no Mac.
    remarks: list[Remark]
    quantization: dict[str, Any]


class WrittenBuild(PlannedBuild):
    path: str


class Dropped(Record):
    reason: str
    tensors: list[str]


class PlanSummary(Record):
    """What `plan` returns, and `convert` with each build's path."""

    source: str
    revision: str | None
    model_type: str
    source_bytes: int
    builds: list[WrittenBuild | PlannedBuild]
    alternatives: list[PlannedBuild]  # What `balanced` would give, where `plan` takes `orcasaq` by default.
    dropped: list[Dropped]
    notes: list[str]


@dataclass
class Verification:
    """What `verify` found in one build."""

    build: Path
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

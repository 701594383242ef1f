"""How much of a Mac's memory a model may use, and how fast it can be read. docs/macs.md says how that is known."""

from typing import NamedTuple

GIB = 1 << 30
WORKING_BYTES = 2 * GIB  # For activations, while a prompt is read.


class Mac(NamedTuple):
    """One size of memory, and a fast chip that is sold with it."""

    memory_gb: int
    default_share: float  # Metal's recommendedMaxWorkingSetSize, on macOS 26.
    chip: str
    bandwidth: float  # Bytes a second.

    @property
    def limit(self) -> int:
        return int(self.memory_gb * GIB * self.default_share)

    @property
    def raised_limit(self) -> int:
        """What `iogpu.wired_limit_mb` can be raised to, while macOS keeps enough to run."""
        reserve = max(4, self.memory_gb // 16)
        return max(self.limit, (self.memory_gb - reserve) * GIB)

    @property
    def raising_command(self) -> str:
        return f"sudo sysctl iogpu.wired_limit_mb={self.raised_limit >> 20}"

    def room(self, cache_bytes: int, *, raised: bool = False) -> int:
        """The bytes that are left for weights."""
        limit = self.raised_limit if raised else self.limit
        return limit - cache_bytes - WORKING_BYTES


MACS = (
    Mac(8, 2 / 3, "M2", 100e9),
    Mac(16, 0.74, "M2 Pro", 200e9),
    Mac(18, 0.74, "M3 Pro", 150e9),
    Mac(24, 0.74, "M4 Pro", 273e9),
    Mac(32, 0.78, "M2 Max", 400e9),
    Mac(36, 0.78, "M4 Max", 410e9),
    Mac(48, 0.78, "M4 Max", 546e9),
    Mac(64, 0.81, "M2 Ultra", 800e9),
    Mac(96, 0.81, "M3 Ultra", 819e9),
    Mac(128, 0.84, "M2 Ultra", 800e9),
    Mac(192, 0.84, "M2 Ultra", 800e9),
    Mac(256, 0.87, "M3 Ultra", 819e9),
    Mac(512, 464 / 512, "M3 Ultra", 819e9),
)


def macs_with_room(weight_bytes: int, cache_bytes: int, *, raised: bool = False) -> list[Mac]:
    """The smallest comes first."""
    return [mac for mac in MACS if weight_bytes <= mac.room(cache_bytes, raised=raised)]

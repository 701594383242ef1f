"""What can happen to a tensor on its way into a build."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from ..errors import OrcaError
from ..formats.quant import Quant


class Rounding(StrEnum):
    """How a matrix's scales, biases and codes are chosen. docs/quality.md describes each. The cheapest is first."""

    NEAREST = "nearest"
    SEARCH = "search"
    CALIBRATED = "calibrated"

    @classmethod
    def parse(cls, name: str) -> Rounding:
        try:
            return cls(name)
        except ValueError:
            raise OrcaError(f"rounding must be one of {', '.join(cls)}, not {name}") from None

    def in_format_1(self, bits: int) -> Rounding:
        """What a build of that format has at this width. It never searched at 2."""
        return Rounding.NEAREST if self is Rounding.SEARCH and bits == 2 else self

    @classmethod
    def costliest(cls, used: Iterable[Rounding]) -> Rounding:
        return max(used, key=list(cls).index, default=cls.NEAREST)

    @property
    def needs_data(self) -> bool:
        """Whether a `Calibrator` does it, and not the kernel alone."""
        return self is Rounding.CALIBRATED

    @property
    def weighs_columns(self) -> bool:
        return self is not Rounding.NEAREST

    @property
    def without_data(self) -> Rounding:
        """What a matrix gets if calibration doesn't reach it."""
        return Rounding.SEARCH if self.needs_data else self


class Copy(NamedTuple):
    """The tensor stays float, or whatever else it is. Its bytes are kept if it has this type already."""

    dtype: str
    add_one: bool = False


class Quantize(NamedTuple):
    """The tensor is rounded to `dtype`, the build's 16-bit type, and then packed with scales of that type."""

    quant: Quant
    rounding: Rounding
    dtype: str


class Repack(NamedTuple):
    """The release's own codes and scales are kept, in the format that holds them exactly."""

    quant: Quant
    dtype: str
    global_scale: str | None = None  # The name of NVFP4's extra tensor.


Action = Copy | Repack | Quantize


def is_calibrated(action: Action) -> bool:
    return isinstance(action, Quantize) and action.rounding.needs_data

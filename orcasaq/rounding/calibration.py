"""What the converter asks of calibrated rounding. `firefly_bridge.calibrate` provides it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..artifact.manifest import CalibrationText, Coverage
from ..formats.quant import Packed
from ..planning.tensors import ModelTensor
from .methods import Quantize

# Where experts' gate or up is this narrow, their down projection also makes up for that one's error. The gain falls
# with the square of the error, and at 4 bits it is lost in the noise.
BITS_WORTH_CORRECTING = 2

Actions = Mapping[ModelTensor, Mapping[str, Quantize]]  # For each tensor, by the build's name.


class PackedRows(NamedTuple):
    """Whole parts of a tensor, from its own `row` on, as these builds hold them."""

    tensor: ModelTensor
    builds: Sequence[str]
    row: int
    packed: Packed
    coverage: Coverage | None  # The layer's, with the first rows of its experts.


class RoundedLayer(NamedTuple):
    """`rows` must be taken before the next layer is asked for."""

    layer: int | None  # None for the head.
    rows: Iterator[PackedRows]


class Calibrator(Protocol):
    @property
    def text(self) -> CalibrationText: ...

    @property
    def notes(self) -> Sequence[str]:
        """What to tell the user before it starts."""

    @property
    def tensors(self) -> Collection[ModelTensor]:
        """Those that it can round."""

    def round(self, actions: Actions, progress: bool) -> Iterator[RoundedLayer]:
        """Every row of each of these tensors, for each of its builds, one layer after another."""

"""What the converter asks of calibrated rounding. `firefly_bridge.calibrate` provides it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..artifact.manifest import CalibrationText
from ..formats.quant import Packed
from ..planning.tensors import ModelTensor
from .methods import Quantize


class PackedRows(NamedTuple):
    """Whole parts of a tensor, from its own `row` on, rounded as `action` says."""

    tensor: ModelTensor
    action: Quantize
    row: int
    packed: Packed


class RoundedLayer(NamedTuple):
    """`rows` must be taken before the next layer is asked for."""

    layer: int | None
    rows: Iterator[PackedRows]


class Calibrator(Protocol):
    @property
    def text(self) -> CalibrationText: ...

    @property
    def tensors(self) -> Collection[ModelTensor]:
        """Those that it can round. All of them are in decoder layers."""

    def round(self, actions: Mapping[ModelTensor, Sequence[Quantize]], progress: bool) -> Iterator[RoundedLayer]:
        """Every row of each of these tensors, once for each of its actions, one layer after another."""

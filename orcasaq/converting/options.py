"""How a conversion is to be carried out, as against which builds it makes."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import OrcaError
from ..formats.quant import FLOAT_MODES
from ..rounding.methods import Rounding


@dataclass(frozen=True, kw_only=True)
class Options:
    """Arguments of `orcasaq.convert`, which explains each."""

    best: bool
    force: bool
    calib: str | Path | None
    text: str | Path | None
    max_tokens: int | None
    window: int | None
    device: str
    threads: int | None
    scheduler: str | None
    progress: bool

    def rounding_for(self, name: str | None, mode: str | None) -> Rounding:
        """The one that was named, or else the default. Raises for arguments that can't go together."""
        default = Rounding.CALIBRATED if self.best else Rounding.SEARCH
        rounding = default if name is None else Rounding.parse(name)
        if self.best and not rounding.needs_data:
            raise OrcaError(f"--best is always calibrated, so leave out --rounding {rounding}")
        if self.best and mode in FLOAT_MODES:
            raise OrcaError(f"--best chooses among affine formats, so leave out --mode {mode}")
        if self.text is not None and not self.best:
            raise OrcaError("evaluation text is used only by --best. Text to calibrate on is --calib")
        if not rounding.needs_data and (self.calib, self.max_tokens, self.window) != (None, None, None):
            raise OrcaError("calibration text, --max-tokens and --window are used only by --rounding calibrated")
        if self.scheduler and rounding.needs_data:
            raise OrcaError("calibrated rounding runs the model layer by layer, so it can't use a cluster")
        if self.threads is not None and self.threads < 1:
            raise OrcaError(f"threads must be at least 1, not {self.threads}")
        return rounding

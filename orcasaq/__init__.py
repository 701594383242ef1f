"""Convert FP8 mixture-of-experts releases to mixed-precision MLX builds."""

from .api import convert, plan, publish, verify
from .errors import OrcaError

__all__ = ["OrcaError", "convert", "plan", "publish", "verify"]

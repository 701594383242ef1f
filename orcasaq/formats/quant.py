"""MLX's quantized formats."""

from typing import Any, NamedTuple

import numpy as np

from .dtypes import narrow
from .encoded import E4M3_VALUES, E8M0_VALUES, FP4
from .safetensors import TensorSpec

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
AFFINE = "affine"
WORD_BITS = 32
# mlx-vlm's names for NVFP4's scale of a whole matrix: one that multiplies, and one that divides.
GLOBAL_MULTIPLIER = "weight_scale_2"
GLOBAL_DIVISOR = "weight_global_scale"
# mlx-lm's name for it. That is the matrix's largest magnitude, which the largest code under the largest scale gives.
GLOBAL_LARGEST = "global_scale"
NVFP4_LARGEST = 6 * 448


class FloatMode(NamedTuple):
    """A mode whose codes are small floats. Each group has a one-byte scale, and no bias."""

    bits: int
    group_size: int
    code_dtype: str
    scale_values: np.ndarray  # By byte.


FLOAT_MODES = {
    "mxfp4": FloatMode(4, 32, FP4, E8M0_VALUES),
    "nvfp4": FloatMode(4, 16, FP4, E4M3_VALUES),
    "mxfp8": FloatMode(8, 32, "F8_E4M3", E8M0_VALUES),
}


class Packed(NamedTuple):
    """A quantized matrix in memory. The fields are named as the tensors of a module are.

    Affine scales and biases are float32 arrays of values that the build's 16-bit type holds exactly.
    In a float mode the scales are bytes.
    """

    weight: np.ndarray  # [rows, words], uint32
    scales: np.ndarray  # [rows, groups]
    biases: np.ndarray | None = None

    def as_stored(self, dtype: str) -> list[np.ndarray]:
        if self.biases is None:
            return [self.weight, self.scales]
        return [self.weight, narrow(self.scales, dtype), narrow(self.biases, dtype)]


class Quant(NamedTuple):
    """A quantized format: its tensors, their size, and its entry in config.json.

    In the affine mode, each group of a row has a 16-bit scale and bias, and weight = scale * code + bias.
    """

    bits: int
    group_size: int
    mode: str = AFFINE

    @classmethod
    def of_mode(cls, mode: str) -> Quant:
        """A float mode has one width and one group size."""
        return cls(FLOAT_MODES[mode].bits, FLOAT_MODES[mode].group_size, mode)

    @classmethod
    def from_config(cls, entry: dict[str, Any]) -> Quant:
        """What an entry leaves out is MLX's own default, not the top-level value. Nothing is checked."""
        given = {key: value for key, value in entry.items() if value is not None}
        mode = str(given.get("mode", AFFINE))
        default = cls.of_mode(mode) if mode in FLOAT_MODES else cls(4, 64)
        return cls(given.get("bits", default.bits), given.get("group_size", default.group_size), mode)

    def config_entry(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"group_size": self.group_size, "bits": self.bits}
        if not self.is_affine:
            entry["mode"] = self.mode
        return entry

    @property
    def is_affine(self) -> bool:
        return self.mode == AFFINE

    @property
    def is_supported(self) -> bool:
        if self.is_affine:
            return self.bits in BITS and self.group_size in GROUP_SIZES
        return self.mode in FLOAT_MODES and self == Quant.of_mode(self.mode)

    def words(self, columns: int) -> int:
        """The length of a row of packed codes."""
        return columns * self.bits // WORD_BITS

    def groups(self, columns: int) -> int:
        """The length of a row of scales or biases."""
        return columns // self.group_size

    def tensors(self, name: str, shape: tuple[int, ...], scale_dtype: str) -> list[TensorSpec]:
        """What stands in a file for the matrix `name`, in the order of `Packed`'s fields."""
        module = name.removesuffix(".weight")
        *stack, columns = shape
        grid = (*stack, self.groups(columns))
        weight = TensorSpec(f"{module}.weight", "U32", (*stack, self.words(columns)))
        if not self.is_affine:
            return [weight, TensorSpec(f"{module}.scales", "U8", grid)]
        return [
            weight,
            TensorSpec(f"{module}.scales", scale_dtype, grid),
            TensorSpec(f"{module}.biases", scale_dtype, grid),
        ]

    def nbytes(self, weights: int) -> int:
        bytes_per_group = 2 + 2 if self.is_affine else 1
        return 4 * self.words(weights) + bytes_per_group * self.groups(weights)

    def fitted_to(self, columns: int) -> Quant | None:
        """With the largest group, no larger than this one, that divides a row."""
        if not self.is_affine:
            return self if columns % min(GROUP_SIZES) == 0 else None
        for size in reversed(GROUP_SIZES):
            if size <= self.group_size and columns % size == 0:
                return self._replace(group_size=size)
        return None

    def __str__(self) -> str:
        return f"{self.bits}-bit g{self.group_size}" if self.is_affine else self.mode


class Affine(NamedTuple):
    """A matrix in the affine mode, with all that it takes to decode it."""

    packed: Packed
    quant: Quant

    @property
    def shape(self) -> tuple[int, int]:
        rows, groups = self.packed.scales.shape
        return rows, groups * self.quant.group_size

"""MLX's quantized format."""

from typing import Any, NamedTuple

import numpy as np

from .dtypes import narrow
from .safetensors import TensorSpec

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
AFFINE = "affine"
WORD_BITS = 32


class Packed(NamedTuple):
    """A quantized matrix in memory. The fields are named as the tensors of a module are.

    Scales and biases are float32 arrays of values that the build's 16-bit type holds exactly.
    """

    weight: np.ndarray  # [rows, words], uint32
    scales: np.ndarray  # [rows, groups]
    biases: np.ndarray  # [rows, groups]

    def as_stored(self, dtype: str) -> list[np.ndarray]:
        return [self.weight, narrow(self.scales, dtype), narrow(self.biases, dtype)]


class Quant(NamedTuple):
    """A quantized format: its tensors, their size, and its entry in config.json.

    In the affine mode, each group of a row has a 16-bit scale and bias, and weight = scale * code + bias.
    """

    bits: int
    group_size: int
    mode: str = AFFINE

    @classmethod
    def from_config(cls, entry: dict[str, Any]) -> "Quant":
        """What an entry leaves out is MLX's own default, not the top-level value. Nothing is checked."""
        given = {key: value for key, value in entry.items() if value is not None}
        return cls(given.get("bits", 4), given.get("group_size", 64), given.get("mode", AFFINE))

    def config_entry(self) -> dict[str, Any]:
        return {"group_size": self.group_size, "bits": self.bits}

    @property
    def is_supported(self) -> bool:
        return self.mode == AFFINE and self.bits in BITS and self.group_size in GROUP_SIZES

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
        return [
            TensorSpec(f"{module}.weight", "U32", (*stack, self.words(columns))),
            TensorSpec(f"{module}.scales", scale_dtype, grid),
            TensorSpec(f"{module}.biases", scale_dtype, grid),
        ]

    def nbytes(self, weights: int) -> int:
        return 4 * self.words(weights) + 2 * 2 * self.groups(weights)

    def fitted_to(self, columns: int) -> "Quant | None":
        """With the largest group, no larger than this one, that divides a row."""
        for size in reversed(GROUP_SIZES):
            if size <= self.group_size and columns % size == 0:
                return self._replace(group_size=size)
        return None

    def __str__(self) -> str:
        return f"{self.bits}-bit g{self.group_size}"

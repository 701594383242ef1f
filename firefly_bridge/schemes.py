"""Schemes quantize one matrix: torchao's real kernels, or MLX's widths with the converter's own rounding."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import nn

from orcasaq.errors import OrcaError
from orcasaq.formats.encoded import Encoded
from orcasaq.formats.quant import BITS, GROUP_SIZES, Quant
from orcasaq.planning.layout import Layout
from orcasaq.rounding.kernels import matrices as kernels
from orcasaq.rounding.methods import Quantize, Rounding

from .running.sites import Loaded, Site
from .running.variants import SOURCE, Rounded, Variant, stored_forms

TORCHAO = ("w8a8", "int8wo", "int4wo")


class Scheme(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def group_size(self) -> int: ...

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        """Something that a Linear can use in place of `weight`."""

    def variant(self, site: Site, layout: Layout) -> Variant: ...

    def obstacle(self, site: Site, layout: Layout) -> str | None:
        """Why this scheme can't quantize the site, if it can't."""

    def exact_bytes(self, site: Site) -> int: ...

    def nominal_bytes(self, site: Site) -> int:
        """As Firefly counts, which for torchao leaves out some scales and zero points."""


@dataclass(frozen=True)
class Torchao:
    name: str
    group_size: int

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        from torchao.quantization import quantize_

        holder = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        holder.weight = nn.Parameter(weight, requires_grad=False)
        quantize_(holder, self._config(weight.device))
        quantized = holder.weight
        vars(holder).clear()  # torchao ties the holder into a reference cycle, which would keep every layer alive.
        return quantized

    def variant(self, site: Site, layout: Layout) -> Variant:
        return self

    def load(self, site: Site, layout: Layout) -> list[Loaded]:
        return [Loaded(self.quantize(weight)) for weight, _ in SOURCE.load(site, layout)]

    def obstacle(self, site: Site, layout: Layout) -> str | None:
        if not site.linears:
            return "it is not a plain linear layer in transformers"
        trial = _trial(self, site.tensor.shape[-2:], site.dtype, site.device)
        return trial if isinstance(trial, str) else None

    def exact_bytes(self, site: Site) -> int:
        return int(_trial(self, site.tensor.shape[-2:], site.dtype, site.device)) * len(site.linears)

    def nominal_bytes(self, site: Site) -> int:
        size = site.tensor.size
        return size // 2 + 2 * (size // self.group_size) if self.name == "int4wo" else size

    def _config(self, device: torch.device) -> Any:
        from torchao import quantization

        # Left on, set_inductor_config imports the compiler and lowers float32 precision for the whole process.
        if self.name == "w8a8":
            return quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
        if self.name == "int8wo":
            return quantization.Int8WeightOnlyConfig(set_inductor_config=False)
        if device.type == "cuda":
            return quantization.Int4WeightOnlyConfig(
                self.group_size, set_inductor_config=False, int4_packing_format="tile_packed_to_4d"
            )
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        return PrototypeInt4WeightOnlyConfig(self.group_size, set_inductor_config=False)


@cache
def _trial(scheme: Torchao, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> int | str:
    """The bytes that a matrix of this shape takes, or why it can't be run."""
    try:
        weight: Any = scheme.quantize(torch.ones(shape, dtype=dtype, device=device))
        if not hasattr(weight, "__tensor_flatten__"):  # torchao skips these in silence.
            return f"groups of {scheme.group_size} don't divide its input width of {shape[1]}"
        nn.functional.linear(torch.ones(1, shape[1], dtype=dtype, device=device), weight)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, ValueError, ImportError) as error:
        return f"torchao refuses a {dtype} matrix of {list(shape)}: {str(error).strip().partition(chr(10))[0]}"
    return sum(getattr(weight, name).nbytes for name in weight.__tensor_flatten__()[0])


@dataclass(frozen=True)
class Mlx:
    bits: int
    group_size: int
    rounding: Rounding

    @property
    def name(self) -> str:
        return f"mlx{self.bits}"

    @property
    def width(self) -> Quant:
        return Quant(self.bits, self.group_size)

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        values = weight.float().cpu().numpy()
        (packed,) = kernels.quantize(Encoded.unscaled(values), [self._action("BF16")])
        return torch.from_numpy(kernels.dequantize(packed, self.width)).to(weight)

    def variant(self, site: Site, layout: Layout) -> Variant:
        return Rounded((self._action(layout.dtype),) * len(stored_forms(site, layout)))

    def _action(self, dtype: str) -> Quantize:
        return Quantize(self.width, self.rounding.at(self.bits), dtype)

    def obstacle(self, site: Site, layout: Layout) -> str | None:
        odd = [form.shape[-1] for form in stored_forms(site, layout) if form.shape[-1] % self.group_size]
        return f"groups of {self.group_size} don't divide its input width of {odd[0]}" if odd else None

    def exact_bytes(self, site: Site) -> int:
        return self.width.nbytes(site.tensor.size)

    def nominal_bytes(self, site: Site) -> int:
        return self.exact_bytes(site)


def parse_scheme(name: str, group_size: int | None = None, rounding: str = "search") -> Scheme:
    if name in TORCHAO:
        if group_size is not None and group_size < 1:
            raise OrcaError(f"the group size must be positive, not {group_size}")
        return Torchao(name, group_size or 32)
    match = re.fullmatch(r"mlx(\d)", name)
    if not match or int(match[1]) not in BITS:
        raise OrcaError(f"scheme must be one of {', '.join([*TORCHAO, *(f'mlx{bits}' for bits in BITS)])}, not {name}")
    if group_size not in (None, *GROUP_SIZES):
        raise OrcaError(f"MLX has groups of 32, 64 or 128, not {group_size}")
    return Mlx(int(match[1]), group_size or 64, data_free_rounding(rounding))


def data_free_rounding(rounding: str) -> Rounding:
    if rounding not in ("search", "nearest"):
        raise OrcaError(
            f"rounding must be search or nearest here, not {rounding}. "
            "A policy fitted with search also suits `convert --rounding calibrated`"
        )
    return Rounding(rounding)


def dtype_for(scheme: str | None, dtype: str, device: torch.device) -> str:
    """torchao's CUDA int4 kernel takes only BF16."""
    return "bfloat16" if dtype == "auto" and scheme == "int4wo" and device.type == "cuda" else dtype

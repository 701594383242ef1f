"""Schemes quantize one matrix: torchao's real kernels, or MLX's widths with the converter's own rounding."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from orcasaq.errors import OrcaError
from orcasaq.formats.encoded import Encoded
from orcasaq.formats.quant import BITS, GROUP_SIZES, Quant
from orcasaq.planning.copying import is_copied_at
from orcasaq.planning.layout import Layout
from orcasaq.rounding.kernels import matrices
from orcasaq.rounding.methods import Quantize, Rounding

from .running.assembling import Weights
from .running.modules import Loaded, each_matrix
from .running.sites import Site
from .running.skeleton import silence_torchao
from .running.variants import SOURCE, Order, Rounded, Variant

TORCHAO = ("w8a8", "int8wo", "int4wo")
MLX_BITS = {f"mlx{bits}": bits for bits in BITS}
TORCHAO_GROUP_SIZE = 32
MLX_GROUP_SIZE = 64


class Scheme(Protocol):
    """What `--scheme` names: one way to quantize, for every matrix that isn't kept in float."""

    @property
    def name(self) -> str: ...

    @property
    def group_size(self) -> int: ...

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        """Something that a Linear can use in place of `weight`."""

    def variant(self, site: Site, layout: Layout) -> Variant:
        """The site's own weights, quantized."""

    def obstacle(self, site: Site, layout: Layout) -> str | None:
        """Why this scheme can't quantize the site, if it can't."""

    def exact_bytes(self, site: Site) -> int:
        """Of the quantized site, with its scales and zero points."""

    def nominal_bytes(self, site: Site) -> int:
        """As Firefly counts, which for torchao leaves out some scales and zero points."""


class _Trial(NamedTuple):
    """What came of quantizing and running one matrix."""

    nbytes: int = 0
    obstacle: str | None = None


@dataclass(frozen=True)
class Torchao:
    """One of torchao's schemes, run by its own kernels. It is the same for every site, so it is its own variant."""

    name: str
    group_size: int

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        silence_torchao()
        from torchao.quantization import quantize_

        rows, columns = weight.shape
        holder = nn.Linear(columns, rows, bias=False, device="meta")
        holder.weight = nn.Parameter(weight, requires_grad=False)
        quantize_(holder, self._config(weight.device))
        quantized = holder.weight
        vars(holder).clear()  # torchao ties the holder into a reference cycle, which would keep every layer alive.
        return quantized

    def variant(self, site: Site, layout: Layout) -> Variant:
        return self

    def load(self, order: Order) -> Weights:
        originals = SOURCE.load(order)
        return lambda: [Loaded(self.quantize(matrix)) for matrix in each_matrix(originals())]

    def obstacle(self, site: Site, layout: Layout) -> str | None:
        if not site.matrices:
            return "it is not a plain linear layer in transformers"
        return self._trial(site).obstacle

    def exact_bytes(self, site: Site) -> int:
        return self._trial(site).nbytes * site.matrices

    def nominal_bytes(self, site: Site) -> int:
        weights = site.tensor.size
        if self.name != "int4wo":
            return weights
        groups = weights // self.group_size
        return weights // 2 + 2 * groups

    def _trial(self, site: Site) -> _Trial:
        rows, columns = site.tensor.shape[-2:]
        return _try_torchao(self, rows, columns, site.dtype, site.device)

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
def _try_torchao(scheme: Torchao, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> _Trial:
    """Its limits and its padding depend on the kernel, so the only way to know them is to try."""
    try:
        weight: Any = scheme.quantize(torch.ones(rows, columns, dtype=dtype, device=device))
        if not hasattr(weight, "__tensor_flatten__"):  # torchao skips these in silence.
            return _Trial(obstacle=_uneven_groups(scheme.group_size, columns))
        nn.functional.linear(torch.ones(1, columns, dtype=dtype, device=device), weight)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, ValueError, ImportError) as error:
        first_line = str(error).strip().partition("\n")[0]
        return _Trial(obstacle=f"torchao refuses a {dtype} matrix of {[rows, columns]}: {first_line}")
    part_names, _ = weight.__tensor_flatten__()
    return _Trial(nbytes=sum(getattr(weight, name).nbytes for name in part_names))


@dataclass(init=False)
class Mlx:
    """One of MLX's formats, rounded as `convert` would round it, and then run in float."""

    quant: Quant
    rounding: Rounding  # As it was asked for. `_action` has what this width gets.

    def __init__(self, bits: int, group_size: int, rounding: Rounding) -> None:
        self.quant = Quant(bits, group_size)
        self.rounding = rounding

    @property
    def name(self) -> str:
        return f"mlx{self.quant.bits}"

    @property
    def group_size(self) -> int:
        return self.quant.group_size

    def quantize(self, weight: torch.Tensor) -> torch.Tensor:
        """For treated weights. No build holds those, so there is no build's type to match, and BF16 can't overflow."""
        matrix = Encoded.unscaled(weight.float().cpu().numpy())
        (packed,) = matrices.quantize(matrix, [self._action("BF16")])
        values = matrices.dequantize(packed, self.quant)
        return torch.from_numpy(values).to(weight)

    def variant(self, site: Site, layout: Layout) -> Variant:
        action = self._action(layout.dtype)
        return Rounded(tuple(action for _ in site.forms))

    def obstacle(self, site: Site, layout: Layout) -> str | None:
        for form in site.forms:
            if is_copied_at(layout, form, self.quant.bits):
                return "a build copies it from the source with no error at this width"
            columns = form.shape[-1]
            if columns % self.group_size:
                return _uneven_groups(self.group_size, columns)
        return None

    def exact_bytes(self, site: Site) -> int:
        return self.quant.nbytes(site.tensor.size)

    def nominal_bytes(self, site: Site) -> int:
        return self.exact_bytes(site)

    def _action(self, dtype: str) -> Quantize:
        return Quantize(self.quant, self.rounding, dtype)


def parse_scheme(name: str, group_size: int | None = None, rounding: str = "search") -> Scheme:
    if name in TORCHAO:
        if group_size is not None and group_size < 1:
            raise OrcaError(f"the group size must be positive, not {group_size}")
        return Torchao(name, group_size or TORCHAO_GROUP_SIZE)
    if name in MLX_BITS:
        if group_size is not None and group_size not in GROUP_SIZES:
            raise OrcaError(f"MLX has groups of 32, 64 or 128, not {group_size}")
        return Mlx(MLX_BITS[name], group_size or MLX_GROUP_SIZE, data_free_rounding(rounding))
    known = [*TORCHAO, *MLX_BITS]
    raise OrcaError(f"scheme must be one of {', '.join(known)}, not {name}")


def data_free_rounding(rounding: str) -> Rounding:
    allowed = [each for each in Rounding if not each.needs_data]
    if rounding not in allowed:
        raise OrcaError(
            f"rounding must be {' or '.join(allowed)} here, not {rounding}. "
            "A policy fitted with search also suits `convert --rounding calibrated`"
        )
    return Rounding(rounding)


def dtype_for(scheme: str | None, dtype: str, device: torch.device) -> str:
    """torchao's CUDA int4 kernel takes only BF16."""
    if dtype == "auto" and scheme == "int4wo" and device.type == "cuda":
        return "bfloat16"
    return dtype


def _uneven_groups(group_size: int, columns: int) -> str:
    return f"groups of {group_size} don't divide its input width of {columns}"

"""A tensor of the model, as the runtime expects it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from ..formats.dtypes import FLOATS
from ..source.encodings.weight import Weight
from ..source.formulas import Formula
from ..source.slabs import Slab
from .roles import MLP_ROLES, PROJECTIONS, Projection, Role, layer_of, role_of

LATENT_HALVES = (".embed_q.weight", ".unembed_out.weight")


class Home(NamedTuple):
    """A stored matrix that several tensors share, such as qkv_proj."""

    name: str
    shape: tuple[int, ...]
    rows: tuple[int, ...]  # Where each part of one of those tensors starts.


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """A tensor's name and shape in a build, before any rounding, and where in the source its rows are."""

    name: str
    path: str  # Of its module in the runtime.
    shape: tuple[int, ...]
    parts: tuple[Slab, ...]  # Its rows, in order. A stack has one part for each matrix.
    add_one: bool = False
    formula: Formula | None = None  # If it is computed. Its parts are then the formula's operands.
    home: Home | None = None
    obstacle: str | None = None  # Why the runtime can't take it quantized.
    widens: bool = False  # A trace showed that in float32 it would turn the activations to float32.
    traced_role: Role | None = None
    is_traced_module: bool = False  # The weight of a module that a trace showed to have a quantized form.

    @property
    def stored_name(self) -> str:
        return self.home.name if self.home else self.name

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.home.shape if self.home else self.shape

    @cached_property
    def role(self) -> Role:
        return self.traced_role or role_of(self.path)

    @cached_property
    def layer(self) -> int | None:
        return layer_of(self.path)

    @property
    def leaf(self) -> str:
        """The last part of its path, such as q_proj."""
        return self.path.rpartition(".")[2]

    @property
    def projection(self) -> Projection | None:
        return PROJECTIONS.get(self.leaf) if self.role in MLP_ROLES else None

    @property
    def fine_role(self) -> str:
        """Such as routed.down: the finest role that never separates fused siblings. Reports and searches use these."""
        if self.projection is None:
            return self.role
        return f"{self.role}.down" if self.projection == "down" else f"{self.role}.gate_up"

    @cached_property
    def is_encoded(self) -> bool:
        """Whether the release quantized it."""
        return any(part.weight.scales for part in self.parts)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """Its names in the release, as float tensors."""
        return tuple(dict.fromkeys(part.weight.name for part in self.parts))

    @property
    def source_dtype(self) -> str:
        """For a computed tensor, the type of the result."""
        return self.formula.tree.dtype if self.formula else self.parts[0].weight.stored.dtype

    @property
    def is_shifted(self) -> bool:
        """Whether the runtime holds it as the release's value plus a constant."""
        return self.add_one or (self.formula is not None and self.formula.tree.op == "Add")

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def is_matrix(self) -> bool:
        """Whether it is a module's weight that MLX could hold quantized: one matrix, or a stack of them."""
        may_be_stacked = self.is_traced_module or self.role == "routed" or self.name.endswith(LATENT_HALVES)
        has_matrix_shape = len(self.shape) == 2 or (len(self.shape) == 3 and may_be_stacked)
        is_float = self.is_encoded or self.source_dtype in FLOATS
        has_true_rows = self.formula is None and bool(self.parts) and self.parts[0].shape[1:] == self.shape[-1:]
        return self.name.endswith(".weight") and has_matrix_shape and is_float and has_true_rows

    def is_all_of(self, weight: Weight) -> bool:
        """Whether it holds that weight's elements, and no others."""
        return self.formula is None and self.sources == (weight.name,) and self.size == prod(weight.shape)

    def contents(self) -> list[tuple[int, Slab | Formula]]:
        """What fills it: its placed parts, or else its formula."""
        if self.formula:
            return [(0, self.formula)]
        return list(self.placed_parts())

    def placed_parts(self) -> Iterator[tuple[int, Slab]]:
        """Each part with its first row in the stored tensor."""
        if self.home:
            yield from zip(self.home.rows, self.parts)
            return
        row = 0
        for part in self.parts:
            yield row, part
            row += part.shape[0]

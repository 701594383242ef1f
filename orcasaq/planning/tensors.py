"""A tensor of the model, as the runtime expects it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ..formats.dtypes import FLOATS
from ..source.slabs import Slab
from .roles import MLP_ROLES, PROJECTIONS, Projection, Role, layer_of, role_of

LATENT_HALVES = (".embed_q.weight", ".unembed_out.weight")


@dataclass(frozen=True, eq=False)
class ModelTensor:
    """A tensor's name and shape in a build, before any rounding, and where in the source its rows are."""

    name: str  # In the build's files.
    path: str  # Of its module in the runtime.
    shape: tuple[int, ...]
    parts: tuple[Slab, ...]  # Its rows, in order. A stack has one part for each matrix.
    add_one: bool = False

    @cached_property
    def role(self) -> Role:
        return role_of(self.path)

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
        return self.parts[0].weight.stored.dtype

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def is_matrix(self) -> bool:
        """Whether it is a module's weight that MLX could hold quantized: one matrix, or a stack of them."""
        may_be_stacked = self.role == "routed" or self.name.endswith(LATENT_HALVES)
        has_matrix_shape = len(self.shape) == 2 or (len(self.shape) == 3 and may_be_stacked)
        is_float = self.is_encoded or self.source_dtype in FLOATS
        return self.name.endswith(".weight") and has_matrix_shape and is_float

    def placed_parts(self) -> Iterator[tuple[int, Slab]]:
        """Each part with its first row."""
        row = 0
        for part in self.parts:
            yield row, part
            row += part.shape[0]

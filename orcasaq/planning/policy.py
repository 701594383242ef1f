"""Policy files: which tensors are quantized, and at what width. docs/policies.md has each key."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, field_validator, model_validator

from ..documents import Strict, read_yaml
from ..errors import OrcaError
from ..formats.quant import BITS, FLOAT_MODES, Quant
from .roles import Projection, Role
from .tensors import ModelTensor

DEFAULT_GROUP_SIZE = 64
_BUILT_IN = Path(__file__).parent.parent / "policies"
_SELECTORS = ("role", "projection", "layers", "pattern")


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Bits = Annotated[Literal[2, 3, 4, 5, 6, 8], BeforeValidator(_number)]
GroupSize = Annotated[Literal[32, 64, 128], BeforeValidator(_number)]


class Rule(Strict):
    """Settings for the matrices that meet all of its selectors."""

    role: Annotated[tuple[Role, ...], BeforeValidator(_listed)] = ()
    projection: Annotated[tuple[Projection, ...], BeforeValidator(_listed)] = ()
    layers: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    pattern: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    offset: Annotated[int, Field(ge=-6, le=6)] | None = None
    bits: Bits | None = None
    group_size: GroupSize | None = None
    mode: Literal["affine", "mxfp4", "nvfp4", "mxfp8"] | None = None
    keep_float: bool = False
    include_float: bool = False

    @property
    def sets_bits(self) -> bool:
        return self.bits is not None or self.offset is not None

    def bits_at(self, base: int) -> int:
        """Rounded up to a width that MLX has."""
        wanted = self.bits or base + (self.offset or 0)
        return next((bits for bits in BITS if bits >= wanted), BITS[-1])

    @field_validator("layers", mode="before")
    @classmethod
    def _as_ranges(cls, value: Any) -> list[str]:
        ranges = []
        for item in _listed(value):
            if type(item) not in (int, str):
                raise ValueError("write layers as 3, 0-3 or a list of those")
            ranges += str(item).replace(" ", "").split(",")
        for text in ranges:
            if not re.fullmatch(r"\d+(-\d+)?", text) or not layer_range(text):
                raise ValueError(f"{text!r} is not a layer such as 3 or a range such as 0-3")
        return ranges

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        choices = [self.offset is not None, self.bits is not None, self.keep_float]
        if sum(choices) > 1 or (self.keep_float and self.include_float):
            raise ValueError("offset, bits and keep_float exclude each other, as do keep_float and include_float")
        if self.mode and self.keep_float:
            raise ValueError("mode and keep_float exclude each other")
        if self.mode and self.mode in FLOAT_MODES:
            fixed = Quant.of_mode(self.mode)
            given = Quant(self.bits or fixed.bits, self.group_size or fixed.group_size, self.mode)
            if self.offset is not None or given != fixed:
                raise ValueError(f"{self.mode} always has {fixed.bits} bits in groups of {fixed.group_size}")
        if not (any(choices) or self.mode or self.group_size or self.include_float):
            raise ValueError("it sets nothing: give offset, bits, mode, group_size, keep_float or include_float")
        for key in _SELECTORS:
            if key in self.model_fields_set and not getattr(self, key):
                raise ValueError(f"{key} is an empty list")
        if any(re.search(r"experts\.[\d\[]", pattern) for pattern in self.pattern):
            raise ValueError("MLX stacks a layer's experts, so a pattern can't pick out some of them")
        return self

    def __str__(self) -> str:
        given = []
        for key, value in self:
            if value:
                given.append(f"{key}: {' '.join(value) if isinstance(value, tuple) else value}")
        return ", ".join(given)


class Policy(Strict):
    """Rules, in order. For each setting, the last rule that gives it wins."""

    format: Annotated[Literal[1], BeforeValidator(_number)] = 1
    name: str = "custom"
    description: str = ""
    base_bits: Bits | None = None
    group_size: dict[Bits, GroupSize] = {}
    rules: Annotated[tuple[Rule, ...], BeforeValidator(lambda rules: rules or ())] = ()

    @field_validator("group_size", mode="before")
    @classmethod
    def _for_every_base(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else dict.fromkeys(BITS, value)

    def default(self, base: int) -> Quant:
        """For a matrix that no rule speaks of."""
        for bits, group_size in self.group_size.items():
            if bits == base:
                return Quant(base, group_size)
        return Quant(base, DEFAULT_GROUP_SIZE)

    def with_quants(self, quants: dict[ModelTensor, Quant], base: int, name: str, description: str) -> "Policy":
        """This policy at one base, with these tensors fixed at other widths."""
        paths: dict[Quant, list[str]] = defaultdict(list)
        for tensor, quant in quants.items():
            paths[quant].append(tensor.path)
        rules = list(self.rules)
        for quant in sorted(paths):
            settings = quant.config_entry() if quant.is_affine else {"mode": quant.mode}
            rules.append(Rule.model_validate({"pattern": paths[quant], **settings}))
        changes = {"name": name, "description": description, "base_bits": base, "rules": tuple(rules)}
        return self.model_copy(update=changes)

    def document(self) -> dict[str, Any]:
        return {"format": self.format, "name": self.name} | self.model_dump(mode="json", exclude_defaults=True)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.document(), sort_keys=False)


def built_in_policies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("[!.]*.yaml"))}


def load_policy(policy: str | Path | Policy) -> Policy:
    """By the name of a built-in one, or from a file."""
    if isinstance(policy, Policy):
        return policy
    built_in = built_in_policies()
    path = built_in[policy] if isinstance(policy, str) and policy in built_in else Path(policy).expanduser()
    if not path.exists() or path.is_dir():
        raise OrcaError(f"policy {policy} is neither a file nor one of {', '.join(built_in)}")
    return read_yaml(path, Policy)


def layer_range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)

"""Policy files: which tensors are quantized, and at what width. docs/policies.md has each key."""

import re
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ..documents import Strict, read_yaml, yaml_text
from ..errors import OrcaError
from ..formats.quant import AFFINE, BITS, FLOAT_MODES, Quant
from .roles import Projection, Role

DEFAULT_GROUP_SIZE = 64
_BUILT_IN = Path(__file__).parent.parent / "policies"
_SELECTORS = ("role", "projection", "layers", "pattern")
_LAYER_RANGE = re.compile(r"(?P<first>-?\d{1,9})(-(?P<last>-?\d{1,9}))?")
MAX_EXTENDS = 10


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Bits = Annotated[Literal[2, 3, 4, 5, 6, 8], BeforeValidator(_number)]
GroupSize = Annotated[Literal[32, 64, 128], BeforeValidator(_number)]
Mode = Literal["affine", "mxfp4", "nvfp4", "mxfp8"]


class Rule(Strict):
    """Settings for the matrices that meet all of its selectors."""

    when: Literal["moe", "dense"] | None = None  # The kind of model that the rule is for.
    role: Annotated[tuple[Role, ...], BeforeValidator(_listed)] = ()
    projection: Annotated[tuple[Projection, ...], BeforeValidator(_listed)] = ()
    layers: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    pattern: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    offset: Annotated[int, Field(ge=-6, le=6)] | None = None
    bits: Bits | None = None
    group_size: GroupSize | None = None
    mode: Mode | None = None
    keep_float: bool = False
    include_float: bool = False
    flexible: bool = False  # A sized build may give them any width and group size.

    @property
    def sets_bits(self) -> bool:
        return self.bits is not None or self.offset is not None

    @property
    def sets_something(self) -> bool:
        is_about_floats = self.keep_float or self.include_float
        return bool(self.sets_bits or self.mode or self.group_size or is_about_floats or self.flexible)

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
                raise ValueError("write layers as 3, 0-3, -1 or a list of those")
            ranges += str(item).replace(" ", "").split(",")
        for text in ranges:
            if not _LAYER_RANGE.fullmatch(text) or not layer_range(text, depth=10**10):
                raise ValueError(f"{text!r} is not a layer such as 3 or -1, or a range such as 0-3 or -4--1")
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
        if not self.sets_something:
            raise ValueError(
                "it sets nothing: give offset, bits, mode, group_size, keep_float, include_float or flexible"
            )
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
    extends: str | None = None  # None once it is loaded, when it holds that policy's rules too.
    base_bits: Bits | None = None
    mode: Mode = "affine"  # For the matrices that get this mode's width.
    group_size: dict[Bits, GroupSize] = {}
    rules: Annotated[tuple[Rule, ...], BeforeValidator(lambda rules: rules or ())] = ()

    @field_validator("group_size", mode="before")
    @classmethod
    def _for_every_base(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else dict.fromkeys(BITS, value)

    def default(self, base: int) -> Quant:
        """For a matrix that no rule speaks of."""
        return self.in_mode(Quant(base, self.group_size_at(base)))

    def group_size_at(self, base: int) -> int:
        for bits, group_size in self.group_size.items():
            if bits == base:
                return group_size
        return DEFAULT_GROUP_SIZE

    def in_mode(self, affine: Quant) -> Quant:
        if self.mode != AFFINE and affine.bits == FLOAT_MODES[self.mode].bits:
            return Quant.of_mode(self.mode)
        return affine

    def extended_by(self, child: Policy) -> Policy:
        """The child, with this policy's rules before its own, and this policy's settings where it gives none."""
        inherited = {
            "extends": None,
            "base_bits": child.base_bits or self.base_bits,
            "mode": child.mode if "mode" in child.model_fields_set else self.mode,
            "group_size": self.group_size | child.group_size,
            "rules": self.rules + child.rules,
        }
        return child.model_copy(update=inherited)

    def document(self) -> dict[str, Any]:
        return {"format": self.format, "name": self.name} | self.model_dump(mode="json", exclude_defaults=True)

    def to_yaml(self) -> str:
        return yaml_text(self.document())


class ChosenPolicy(NamedTuple):
    policy: Policy
    bits: int | None = None  # The base width of the build that it was copied from.
    notes: tuple[str, ...] = ()


def built_in_policies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN.glob("[!.]*.yaml"))}


def load_policy(policy: str | Path | Policy) -> Policy:
    """By the name of a built-in one, or from a file. It comes with the rules of those that it extends."""
    folder = Path()
    if not isinstance(policy, Policy):
        path = _find(policy, folder)
        policy = read_yaml(path, Policy)
        folder = path.parent
    lineage = [policy]
    while lineage[0].extends is not None:
        if len(lineage) > MAX_EXTENDS:
            raise OrcaError(f"policy {policy.name} extends itself, or more than {MAX_EXTENDS} others in a row")
        path = _find(lineage[0].extends, folder)
        lineage.insert(0, read_yaml(path, Policy))
        folder = path.parent
    return reduce(Policy.extended_by, lineage)


def _find(policy: str | Path, folder: Path) -> Path:
    built_in = built_in_policies()
    if isinstance(policy, str) and policy in built_in:
        return built_in[policy]
    path = folder / Path(policy).expanduser()
    if not path.exists() or path.is_dir():
        raise OrcaError(f"policy {path} is neither a file nor one of {', '.join(built_in)}")
    return path


def layer_range(text: str, depth: int) -> range:
    """Both ends are included. Negative numbers count back from the model's last layer, which is -1."""
    match = _LAYER_RANGE.fullmatch(text)
    assert match
    first = int(match["first"])
    last = int(match["last"] or first)
    if first < 0:
        first += depth
    if last < 0:
        last += depth
    return range(first, last + 1)

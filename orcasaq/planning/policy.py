"""Policies: which tensors are quantized, and at what width."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, field_validator, model_validator

from ..documents import Strict, read_yaml
from ..errors import OrcaError
from ..formats import BITS, Width
from .layout import Tensor
from .roles import Projection, Role

BUILT_IN = Path(__file__).parent.parent / "policies"
DEFAULT_GROUP_SIZE = 64


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Bits = Annotated[Literal[2, 3, 4, 5, 6, 8], BeforeValidator(_number)]
GroupSize = Annotated[Literal[32, 64, 128], BeforeValidator(_number)]


class Rule(Strict):
    role: Annotated[tuple[Role, ...], BeforeValidator(_listed)] = ()
    projection: Annotated[tuple[Projection, ...], BeforeValidator(_listed)] = ()
    layers: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    pattern: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    offset: Annotated[int, Field(ge=-6, le=6)] | None = None
    bits: Bits | None = None
    group_size: GroupSize | None = None
    keep_float: bool = False
    include_float: bool = False

    @field_validator("layers", mode="before")
    @classmethod
    def _ranges(cls, value: Any) -> list[str]:
        if not all(type(item) in (int, str) for item in _listed(value)):
            raise ValueError("write layers as 3, 0-3 or a list of those")
        spans = [span.replace(" ", "") for item in _listed(value) for span in str(item).split(",")]
        for span in spans:
            if not re.fullmatch(r"\d+(-\d+)?", span) or not layer_range(span):
                raise ValueError(f"{span!r} is not a layer such as 3 or a range such as 0-3")
        return spans

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        choices = [self.offset is not None, self.bits is not None, self.keep_float]
        if sum(choices) > 1 or (self.keep_float and self.include_float):
            raise ValueError("offset, bits and keep_float exclude each other, as do keep_float and include_float")
        if not (any(choices) or self.group_size or self.include_float):
            raise ValueError("it sets nothing: give offset, bits, group_size, keep_float or include_float")
        if empty := [
            key
            for key in ("role", "projection", "layers", "pattern")
            if key in self.model_fields_set and not getattr(self, key)
        ]:
            raise ValueError(f"{empty[0]} is an empty list")
        if any(re.search(r"experts\.[\d\[]", pattern) for pattern in self.pattern):
            raise ValueError("MLX stacks a layer's experts, so a pattern can't pick out some of them")
        return self

    def matches(self, tensor: Tensor) -> bool:
        return (
            (not self.role or tensor.role in self.role)
            and (not self.projection or tensor.projection in self.projection)
            and (
                not self.layers
                or any(tensor.layer in layer_range(span) for span in self.layers if tensor.layer is not None)
            )
            and (not self.pattern or bool(matching_patterns(tensor, self.pattern)))
        )

    def __str__(self) -> str:
        return ", ".join(
            f"{key}: {' '.join(value) if isinstance(value, tuple) else value}" for key, value in self if value
        )


class Policy(Strict):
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

    def default(self, base: int) -> Width:
        return Width(base, dict[int, int](self.group_size.items()).get(base, DEFAULT_GROUP_SIZE))

    def width(self, rules: Sequence[Rule], base: int) -> Width | None:
        """What the rules that match a tensor make of it. Later rules win."""
        (bits, group_size), keep_float = self.default(base), False
        for rule in rules:
            if rule.bits or rule.offset is not None:
                wanted = rule.bits or base + (rule.offset or 0)
                bits, keep_float = next((width for width in BITS if width >= wanted), BITS[-1]), False
            keep_float = (keep_float or rule.keep_float) and not rule.include_float
            group_size = rule.group_size or group_size
        return None if keep_float else Width(bits, group_size)

    def with_widths(self, widths: dict[Tensor, Width], base: int, name: str, description: str) -> "Policy":
        """This policy at one base, with these tensors fixed at other widths."""
        paths: dict[Width, list[str]] = {}
        for tensor, width in widths.items():
            paths.setdefault(width, []).append(tensor.path)
        rules = [Rule.model_validate({"pattern": paths[width], **width._asdict()}) for width in sorted(paths)]
        changes = {
            "name": name,
            "description": description,
            "base_bits": base,
            "rules": (*self.rules, *rules),
        }
        return self.model_copy(update=changes)

    def document(self) -> dict[str, Any]:
        return {"format": self.format, "name": self.name} | self.model_dump(mode="json", exclude_defaults=True)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.document(), sort_keys=False)


def load_policy(policy: str | Path | Policy) -> Policy:
    if isinstance(policy, Policy):
        return policy
    built_in = {path.stem: path for path in BUILT_IN.glob("[!.]*.yaml")}
    path = built_in.get(policy) if isinstance(policy, str) else None
    path = path or Path(policy).expanduser()
    if not path.exists() or path.is_dir():
        raise OrcaError(f"policy {policy} is neither a file nor one of {', '.join(sorted(built_in))}")
    return read_yaml(path, Policy)


def matching_patterns(tensor: Tensor, patterns: tuple[str, ...]) -> set[str]:
    """Patterns are globs on the end of the runtime's module path or of the name in the release."""
    source = tensor.sources[0].replace(".experts.0.", ".experts.N.")  # It stands for them all.
    names = (tensor.path, tensor.name, source, source.removesuffix(".weight"))
    endings = {name.split(".", n)[n] for name in names for n in range(name.count(".") + 1)}
    plain, globs = _by_kind(patterns)
    return (endings & plain) | {glob for glob in globs if any(fnmatchcase(ending, glob) for ending in endings)}


@lru_cache
def _by_kind(patterns: tuple[str, ...]) -> tuple[frozenset[str], list[str]]:
    """A fitted policy lists every module by name, and a set keeps that quick."""
    globs = [pattern for pattern in patterns if re.search(r"[*?\[]", pattern)]
    return frozenset(patterns).difference(globs), globs


def layer_range(span: str) -> range:
    first, _, last = span.partition("-")
    return range(int(first), int(last or first) + 1)

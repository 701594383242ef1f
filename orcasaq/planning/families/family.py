"""A family file. docs/families.md has each key."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, field_validator

from ...documents import Strict, read_yaml
from ...errors import OrcaError

MAX_PATTERN_LENGTH = 2000
MLX_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Keys that say what a trace would.
_RULE_KEYS = {"rename", "stack_as", "module_paths", "fuses", "split_latent", "add_one", "channels_last"}
_YAML_NULLS = ("", "~", "null", "Null", "NULL")


def _checked_pattern(pattern: str, replacement: str = "") -> str:
    if max(len(pattern), len(replacement)) > MAX_PATTERN_LENGTH:
        raise ValueError(f"a pattern or its replacement is over the limit of {MAX_PATTERN_LENGTH:,} characters")
    try:
        re.compile(pattern).sub(replacement, "", count=-1)  # Parses both, and replaces nothing.
    except (re.error, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r} is not a usable regular expression: {error}") from error
    return pattern


def _checked_rewrites(rewrites: dict[str, str]) -> dict[str, str]:
    for pattern, replacement in rewrites.items():
        _checked_pattern(pattern, replacement)
    return rewrites


def _none_if_null(value: Any) -> Any:
    return None if value in _YAML_NULLS else value


Runtime = Literal["mlx-lm", "mlx-vlm"]
RUNTIMES: tuple[Runtime, ...] = ("mlx-lm", "mlx-vlm")
Pattern = Annotated[Annotated[str, AfterValidator(_checked_pattern)] | None, BeforeValidator(_none_if_null)]
Rewrites = Annotated[dict[str, str], AfterValidator(_checked_rewrites)]


class Family(Strict):
    """What a trace can't tell of an architecture, and the rules for it where there is no trace."""

    model_types: tuple[str, ...] = ()
    runtimes: tuple[Runtime, ...] = RUNTIMES
    trace: Literal["if_possible", "always", "never"] = "if_possible"
    trace_as: Rewrites = {}
    runtime_model_type: str | None = None
    setting_aliases: dict[str, str] = {}
    drop: Pattern = None
    note: Annotated[str | None, BeforeValidator(_none_if_null)] = None
    memory_note: Annotated[str | None, BeforeValidator(_none_if_null)] = None
    prompt_tokens: NonNegativeInt = 0
    stack_as: Literal["switch_mlp", "experts"] = "switch_mlp"
    keep_mtp: bool = False
    rename: Rewrites = {}
    module_paths: Rewrites = {r"^model\.language_model\.": "language_model.model."}
    fuses: Rewrites = {}
    split_latent: bool = False
    add_one: Pattern = None
    channels_last: Pattern = None
    zero_centered_norms: bool = False
    linear_router: bool = False
    per_head_kv_scales: bool = False
    sharded_qkv: bool = False
    allow_zeros: Pattern = None
    keep_float: Pattern = None
    copy_nvfp4: bool = True

    @field_validator("runtimes")
    @classmethod
    def _names_a_runtime(cls, runtimes: tuple[Runtime, ...]) -> tuple[Runtime, ...]:
        if not runtimes:
            raise ValueError("list mlx-lm, mlx-vlm or both, or leave the key out")
        return tuple(dict.fromkeys(runtimes))

    @property
    def built_in(self) -> bool:
        return self in _built_in()

    @property
    def has_rules(self) -> bool:
        """Whether it describes the architecture, norms included. One that only asks for a trace doesn't."""
        return bool(self.model_types) and self.trace != "always"

    def renamed(self, name: str) -> str:
        return rewrite(self.rename, name)

    def stacked_name(self, block: str, projection: str, leaf: str) -> str:
        return f"{block}.{self.stack_as}.{MLX_NAMES.get(projection, projection)}.{leaf}"

    def module_path(self, name: str) -> str:
        return rewrite(self.module_paths, name.removesuffix(".weight"))

    def fused_path(self, path: str) -> str:
        """The module that holds this one's rows once the runtime has joined siblings."""
        return rewrite(self.fuses, path)


def find_family(model_type: str, file: str | Path | None = None) -> Family:
    """A file's keys replace those of the built-in family, if there is one."""
    known = next((family for family in _built_in() if model_type in family.model_types), Family())
    if file is None:
        return known
    given = read_yaml(Path(file).expanduser(), Family)
    if given.model_types and model_type not in given.model_types:
        raise OrcaError(f"{file} describes {', '.join(given.model_types)}, but the source is {model_type}")
    if given.runtime_model_type in _YAML_NULLS:
        raise OrcaError(f"{file}: runtime_model_type: give a model type, such as {model_type}, or leave the key out")
    keys = given.model_dump(exclude_unset=True)
    if not _RULE_KEYS.isdisjoint(keys):
        keys.setdefault("trace", "never")
    return known.model_copy(update=keys)


def matches(pattern: str | None, name: str) -> bool:
    """For the keys that hold a pattern, and may be unset."""
    return bool(pattern and re.search(pattern, name))


@cache
def _built_in() -> list[Family]:
    return [read_yaml(path, Family) for path in sorted(Path(__file__).parent.glob("[!.]*.yaml"))]


def rewrite(rewrites: dict[str, str], name: str) -> str:
    for pattern, replacement in rewrites.items():
        name = re.sub(pattern, replacement, name)
    return name

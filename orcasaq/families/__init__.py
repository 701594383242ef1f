"""Families are data: what a runtime needs beyond the generic layout rules. docs/families.md has each key."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from ..documents import Strict, read_yaml
from ..errors import OrcaError

_MLX_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _valid_pattern(pattern: str, replacement: str = "") -> str:
    try:
        re.sub(pattern, replacement, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"{pattern!r} is not a usable regular expression: {error}") from error
    return pattern


Pattern = Annotated[str, AfterValidator(_valid_pattern)]
Rewrites = Annotated[
    dict[str, str],
    AfterValidator(lambda rules: {_valid_pattern(old, new): new for old, new in rules.items()}),
]


class Family(Strict):
    model_types: tuple[str, ...] = ()
    runtimes: tuple[Literal["mlx-lm", "mlx-vlm"], ...] = ("mlx-lm", "mlx-vlm")
    runtime_model_type: str | None = None
    setting_aliases: dict[str, str] = {}
    drop: Pattern | None = None
    note: str | None = None
    stack_as: Literal["switch_mlp", "experts"] = "switch_mlp"
    keep_mtp: bool = False
    rename: Rewrites = {}
    module_paths: Rewrites = {r"^model\.language_model\.": "language_model.model."}
    fuses: Rewrites = {}
    split_latent: bool = False
    add_one: Pattern | None = None
    channels_last: Pattern | None = None
    zero_centered_norms: bool = False
    linear_router: bool = False
    per_head_kv_scales: bool = False

    @property
    def built_in(self) -> bool:
        return self in _built_in()

    def renamed(self, name: str) -> str:
        return _rewrite(self.rename, name)

    def stacked_name(self, block: str, projection: str, leaf: str) -> str:
        return f"{block}.{self.stack_as}.{_MLX_NAMES.get(projection, projection)}.{leaf}"

    def module_path(self, name: str) -> str:
        return _rewrite(self.module_paths, name.removesuffix(".weight"))

    def fused_path(self, path: str) -> str:
        """The module that holds this one's rows once the runtime has joined siblings."""
        return _rewrite(self.fuses, path)


def find_family(model_type: str, file: str | Path | None = None) -> Family:
    """A file's keys replace those of the built-in family, if there is one."""
    known = next((family for family in _built_in() if model_type in family.model_types), Family())
    if file is None:
        return known
    family = read_yaml(Path(file).expanduser(), Family)
    if family.model_types and model_type not in family.model_types:
        raise OrcaError(f"{file} describes {', '.join(family.model_types)}, but the source is {model_type}")
    return known.model_copy(update=family.model_dump(exclude_unset=True))


@cache
def _built_in() -> list[Family]:
    return [read_yaml(path, Family) for path in sorted(Path(__file__).parent.glob("[!.]*.yaml"))]


def _rewrite(rules: dict[str, str], name: str) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name

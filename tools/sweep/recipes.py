"""Reading the facts in architectures.yaml and lines.yaml."""

from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict

Settings = dict[str, Any]

UNSET = "unset"  # As a value, it removes the key.


class Oracle(StrEnum):
    TRANSFORMERS = "transformers"
    RUNTIME = "runtime"  # transformers lacks the model.
    TENSORS = "tensors"  # The runtimes' forward pass needs Metal.


class _Facts(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class Sizes(_Facts):
    """Each applies only to the types whose default config has the key."""

    text: Settings
    tower: Settings
    wrapper: Settings


class Sections(_Facts):
    """Keys for each part of a config. Where there is no `text_config`, the text keys go at the top."""

    text: Settings = {}
    vision: Settings = {}
    audio: Settings = {}
    top: Settings = {}


class Rule(_Facts):
    tensors: str
    encoding: str
    is_optional: bool = False  # It may match nothing.


class Recipe(_Facts):
    """How to make one replica. Tensors are named by regular expressions."""

    model_type: str
    title: str = ""
    form: str = "BF16"
    oracle: Oracle = Oracle.TRANSFORMERS

    # For transformers. `make` is None if it lacks the model.
    make: Sections | None = Sections()
    model_class: str | None = None
    fused_experts: bool = False  # Save the model's own stacks, and not a tensor for each expert.
    zero: str | None = None

    # What turns the saved model into the release.
    config: Sections = Sections()
    rename: dict[str, str] = {}
    transpose: str | None = None
    runtime: str = "mlx-vlm"  # The one to borrow from, and the oracle if transformers isn't.
    borrow: str | None = None  # Parameters of the runtime's model to add, with random values.
    unsanitize: list[str] = []  # Steps from layouts.py, for what was borrowed.
    encode: list[Rule] = []  # The first rule that matches applies. The very first gives the quantization config.
    quantization: Settings = {}  # Changes to that config.
    quantization_in_text: bool = False  # It goes in `text_config`.
    files: Settings = {}  # Changes to the encoding's side files.
    draft: dict[str, str] = {}  # Tensors to store again under another name, as a draft layer that runtimes ignore.

    # For judging.
    sanitize: list[str] = []  # Steps from layouts.py, where the runtimes can't load the float form.
    tables: str | None = None  # Runtime tensors that are too large to stay float, besides the experts.
    may_stay_float: str | None = None
    logit_limit: float = 0.005  # The relative error allowed between models that hold the same values.

    def in_block_fp8(self) -> Recipe:
        rule = Rule(tensors=_read("architectures.yaml")["block_fp8"], encoding="fp8", is_optional=True)
        return self.model_copy(update={"form": "FP8", "encode": [rule]})


@cache
def sizes() -> Sizes:
    return Sizes(**_read("architectures.yaml")["sizes"])


@cache
def architectures() -> dict[str, Recipe]:
    """By transformers' model type."""
    types = _read("architectures.yaml")["types"]
    return {name: Recipe(model_type=name, **facts) for name, facts in types.items()}


@cache
def lines() -> dict[str, Recipe]:
    """By line and form, such as "laguna-nvfp4"."""
    types = _read("architectures.yaml")["types"]
    recipes = {}
    for line, facts in _read("lines.yaml")["lines"].items():
        own = {"model_type": line} | facts
        forms = own.pop("forms")
        shared = merged(types.get(own["model_type"], {}), own)
        for form, changes in forms.items():
            recipes[f"{line}-{form.lower()}"] = Recipe(**merged(shared | {"form": form}, changes))
    return recipes


def merged(base: Settings, changes: Settings) -> Settings:
    result = dict(base)
    for key, value in changes.items():
        both_nest = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_nest else value
    return result


def edited(settings: Settings, changes: Settings) -> Settings:
    return {key: value for key, value in (settings | changes).items() if value != UNSET}


@cache
def _read(file: str) -> Settings:
    return yaml.safe_load(Path(__file__).with_name(file).read_text())

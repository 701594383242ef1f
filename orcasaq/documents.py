"""Reading and writing the small JSON and YAML files that describe models, policies and builds."""

import hashlib
import json
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from .disk import sync
from .errors import OrcaError

MAX_YAML_BYTES = 1_000_000
MAX_YAML_ALIASES = 1000
MAX_YAML_VALUES = 500_000  # With every alias written out. No file within MAX_YAML_BYTES has more without them.
MAX_JSON_DEPTH = 64


class Strict(BaseModel):
    """A document that users write. A misspelt key is an error, never a silent default."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Record(BaseModel):
    """A document that OrcaSAQ writes. Keys that it doesn't know are ignored, so a format can gain some."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class _Loader(yaml.BaseLoader):
    """Every scalar stays text for the schema to read. YAML's own guesses make 1:10 seventy, and 010 eight."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._aliases = 0
        self._values = 0
        self._values_in: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        values_before = self._values
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            self._aliases += 1
            self._values += self._values_in.get(node, 1)
        else:
            self._values += 1
            self._values_in[node] = self._values - values_before
        if self._aliases > MAX_YAML_ALIASES or self._values > MAX_YAML_VALUES:
            problem = f"it is over the limit of {MAX_YAML_ALIASES:,} aliases or {MAX_YAML_VALUES:,} values"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml[Model: BaseModel](path: Path, schema: type[Model]) -> Model:
    with path.open("rb") as file:
        text = file.read(MAX_YAML_BYTES + 1)
    if len(text) > MAX_YAML_BYTES:
        raise OrcaError(f"{path} is over the limit of {MAX_YAML_BYTES:,} bytes")
    try:
        data = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise OrcaError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except RecursionError:
        raise OrcaError(f"{path} is nested too deeply") from None
    except (yaml.YAMLError, ValueError) as error:
        raise OrcaError(f"{path} is not valid UTF-8 YAML: {error}") from error
    return validate(data, schema, str(path))


def validate[Model: BaseModel](data: Any, schema: type[Model], origin: str) -> Model:
    """Names the first fault and where it is, counting list items from 1."""
    if not isinstance(data, dict):
        examples = ", ".join(list(schema.model_fields)[:3])
        raise OrcaError(f"{origin} must hold keys and values, such as {examples}")
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        steps = [str(step + 1) if isinstance(step, int) else step for step in fault["loc"]]
        place = " ".join(steps).replace("rules ", "rule ")
        problem = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            problem = "unknown key"
        raise OrcaError(f"{origin}: {place}: {problem}" if place else f"{origin}: {problem}") from error


def parse_json(text: bytes | str, origin: object, kind: Any = dict, check_depth: bool = True) -> Any:
    """Leave out `check_depth` only for a large document whose every level the caller checks."""
    too_deep = OrcaError(f"{origin} is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise OrcaError(f"{origin} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise OrcaError(f"{origin} holds a JSON {type(value).__name__}, which is not the expected form")
    if check_depth and _is_deeper(value, MAX_JSON_DEPTH):
        raise too_deep
    return value


def _is_deeper(value: Any, levels: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return False
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in value)


def without_keys(section: dict[str, Any], *keys: str) -> dict[str, Any]:
    """A copy that lacks these keys, in its sections too."""
    kept = {}
    for key, value in section.items():
        if key not in keys:
            kept[key] = without_keys(value, *keys) if isinstance(value, dict) else value
    return kept


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def yaml_text(value: dict[str, Any]) -> str:
    """Lists of plain values take one line."""
    is_flat = not any(isinstance(item, dict | list) for item in value.values())  # Or it would be one line too.
    return yaml.safe_dump(value, sort_keys=False, default_flow_style=False if is_flat else None, width=120)


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    """After a kill, the file is whole or absent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(data)
        flush_to_disk(file)
    draft.replace(path)


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    sync(file.fileno())


def prepare_folder(out: Path, source_folder: Path | None) -> None:
    """Make a folder for a command's output."""
    if source_folder and out.resolve().is_relative_to(source_folder):
        raise OrcaError(f"{out} is inside the source, which is never written to")
    if out.exists() and not out.is_dir():
        raise OrcaError(f"{out} is a file, not a folder")
    out.mkdir(parents=True, exist_ok=True)

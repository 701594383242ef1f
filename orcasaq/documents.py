"""Reading and writing the small JSON and YAML files that describe models, policies and builds."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import OrcaError

MAX_YAML_BYTES = 1_000_000
Model = TypeVar("Model", bound=BaseModel)


class Strict(BaseModel):
    """A misspelt key is an error, never a silent default."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class _Loader(yaml.BaseLoader):
    """Every scalar stays text for the schema to read. YAML's own guesses make 1:10 seventy, and 010 eight."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, schema: type[Model]) -> Model:
    with path.open("rb") as file:
        data = file.read(MAX_YAML_BYTES + 1)
    if len(data) > MAX_YAML_BYTES:
        raise OrcaError(f"{path} is over the limit of {MAX_YAML_BYTES:,} bytes")
    try:
        return validate(yaml.load(data, _Loader), schema, str(path))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise OrcaError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise OrcaError(f"{path} is not valid UTF-8 YAML: {error}") from error


def validate(data: Any, schema: type[Model], origin: str) -> Model:
    if not isinstance(data, dict):
        raise OrcaError(f"{origin} must hold keys and values, such as {', '.join(list(schema.model_fields)[:3])}")
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = " ".join(str(step + 1) if isinstance(step, int) else step for step in first["loc"])
        problem = "unknown key" if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        raise OrcaError(": ".join(filter(None, (origin, place.replace("rules ", "rule "), problem)))) from error


def parse_json(data: bytes | str, origin: object, kind: Any = dict) -> Any:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise OrcaError(f"{origin} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise OrcaError(f"{origin} holds a JSON {type(value).__name__}, which is not the expected form")
    return value


def json_bytes(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_atomically(path: Path, data: bytes) -> None:
    """After a kill, the file is whole or absent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)

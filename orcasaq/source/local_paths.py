"""Taking paths of the author's machine out of configs, because builds get published."""

import re
from typing import Any

_LOCAL_PATH = re.compile(r"(file://)?(/[^/\n]+/|~\w*/|\.\.?/|[A-Za-z]:[\\/]|\\\\\w)[^\n]*")
# In the middle of a text, such as a command line. It gives away a user's name.
_HOME_FOLDERS = re.compile(r"(?<![\w/.:-])/(home|Users)/([^\s/]+/)+")
# These only record where something was loaded from.
_ORIGIN_KEY = re.compile(r"(name_or_path|_file)$")
# These hold text that the model reads, however much it looks like a path.
_MODEL_TEXT_KEY = re.compile(r"token(s|s_decoder)?$|template|prompt")


def without_local_paths(value: Any) -> Any:
    """A path that only records an origin goes, with its key. Any other keeps its last part, as a loader may need it."""
    if isinstance(value, list):
        return list(map(without_local_paths, value))
    if isinstance(value, dict):
        return _clean_section(value)
    if _is_local_path(value):
        return re.split(r"[\\/]", value.rstrip("\\/"))[-1]
    if isinstance(value, str):
        return _HOME_FOLDERS.sub("", value)
    return value


def _clean_section(section: dict[str, Any]) -> dict[str, Any]:
    cleaned = {}
    for key, value in section.items():
        if _ORIGIN_KEY.search(key) and (_is_local_path(value) or str(value).startswith("/")):
            continue
        cleaned[key] = value if _MODEL_TEXT_KEY.search(key) else without_local_paths(value)
    return cleaned


def _is_local_path(value: Any) -> bool:
    return isinstance(value, str) and bool(_LOCAL_PATH.fullmatch(value))

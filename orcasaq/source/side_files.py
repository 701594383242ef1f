"""The tokenizer, processor and licence files that travel with the weights."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from ..documents import json_bytes, parse_json
from ..errors import OrcaError
from .chat_template import with_chat_template
from .checkpoint import Checkpoint
from .local_paths import without_local_paths
from .store import Store, read_whole

_VOCABULARY = re.compile(
    r"(tokenizer|vocab|tekken)\.json|vocab\.txt"
    r"|(tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?)\.model(\.v\d+)?|\w[\w.-]*\.tiktoken"
)
_SETTINGS = re.compile(
    r"(tokenizer|generation|processor|((video|image|audio)_)?preprocessor)_config\.json"
    r"|(special_tokens_map|added_tokens|chat_template|engram_token_map)\.json|merges\.txt"
    r"|(chat_template\w*|additional_chat_templates/\w[\w.-]*)\.jinja|SYSTEM_PROMPT\.txt"
)
_LICENCE = re.compile(
    r"((MODEL[_-])?LICEN[CS]E|(THIRD_PARTY_)?NOTICES?|USE_POLICY)(?!.KEY)([-_.][A-Z0-9][\w.-]*)?(\.md|\.txt)?"
    r"|[Ll]icen[cs]e(\.md|\.txt)?"
)
# A list of what is wanted, because builds get published and folders hold notes and keys as well.
_WANTED = (_VOCABULARY, _SETTINGS, _LICENCE)
_HOLE = bytes(32)


def read_side_files(source: Checkpoint) -> dict[str, bytes]:
    """What a build copies, by file name."""
    store = source.store
    files = {}
    configs = [source.config]
    for file in store.files:
        if not any(kind.fullmatch(file) for kind in _WANTED):
            continue
        files[file] = read_whole(store, file)
        _refuse_damaged(file, files[file])
        if file.endswith(("_config.json", "chat_template.json")):
            config = parse_json(files[file], file)
            configs.append(config)
            cleaned = without_local_paths(config)
            if cleaned != config:
                files[file] = json_bytes(cleaned)
    files |= _named_code(store, configs)
    files = with_chat_template(files, source.config["model_type"])
    return dict(sorted(files.items()))


def has_tokenizer(files: Iterable[str]) -> bool:
    return any(map(_VOCABULARY.fullmatch, files))


def read_license(store: Store) -> dict[str, str]:
    """The licence fields of the source's model card. A broken card is no reason to refuse the weights."""
    if "README.md" not in store.files or (store.folder and not (store.folder / "README.md").exists()):
        return {}
    front_matter = read_whole(store, "README.md").partition(b"\n---")[0]
    try:
        lines = re.findall(rb"(?m)^license(?:_name|_link)?:.*$", front_matter)
        fields = dict(yaml.safe_load(b"\n".join(lines)) or {})
    except yaml.YAMLError, ValueError, RecursionError:
        return {}
    return without_local_paths({key: value for key, value in fields.items() if isinstance(value, str)})


def _refuse_damaged(file: str, data: bytes) -> None:
    """What a failed download leaves. Parsing a large tokenizer.json would take as long as starting up."""
    is_needed = _VOCABULARY.fullmatch(file) or file.endswith((".json", ".jinja"))
    text = data.removeprefix(b"\xef\xbb\xbf").strip()
    if is_needed and not text:
        raise OrcaError(f"{file} is empty. Download it again")
    if _HOLE in data:
        raise OrcaError(f"{file} holds a run of zeros, as an unfinished download does. Download it again")
    if file.endswith(".json") and not (text.startswith(b"{") and text.endswith(b"}")):
        raise OrcaError(f"{file} is cut short, or is not UTF-8 JSON. Download it again")


def _named_code(store: Store, configs: list[dict[str, Any]]) -> dict[str, bytes]:
    """Python files that the configs name, and those that they import. They are copied, and never run here."""
    modules = [str(configs[0].get("model_file", "")).removesuffix(".py")]
    for config in configs:
        modules += re.findall(r"\b(\w+)\.\w", str(config.get("auto_map")))
    files = {}
    while modules:
        file = f"{modules.pop()}.py"
        if file in store.files and file not in files:
            files[file] = read_whole(store, file)
            _refuse_damaged(file, files[file])
            for imported in re.findall(rb"from \.(?: import )?(\w+)", files[file]):
                modules.append(imported.decode())
    return files

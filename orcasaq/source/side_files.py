"""The tokenizer, processor and licence files that travel with the weights."""

import re
from contextlib import suppress
from typing import Any

import yaml

from ..documents import parse_json
from .checkpoint import Checkpoint
from .store import Store, read_whole

# A list of what is wanted, because builds get published and folders hold notes and keys as well.
_WANTED = re.compile(
    r"(tokenizer|generation|processor|((video|image|audio)_)?preprocessor)_config\.json"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|chat_template|tekken)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?)\.model(\.v\d+)?|\w[\w.-]*\.tiktoken"
    r"|(chat_template\w*|additional_chat_templates/\w[\w.-]*)\.jinja|SYSTEM_PROMPT\.txt"
    r"|((MODEL[_-])?LICEN[CS]E|(THIRD_PARTY_)?NOTICES?|USE_POLICY)(?!.KEY)([-_.][A-Z0-9][\w.-]*)?(\.md|\.txt)?"
    r"|[Ll]icen[cs]e(\.md|\.txt)?"
)


def read_side_files(source: Checkpoint) -> dict[str, bytes]:
    store = source.store
    files = {file: read_whole(store, file) for file in store.files if _WANTED.fullmatch(file)}
    # Code that the configs name is copied for the user's tokenizer, and never run here.
    configs = [source.config, *(_config(files, file) for file in files if file.endswith("_config.json"))]
    modules = re.findall(r"(\w+)\.\w+", str([config.get("auto_map") for config in configs]))
    modules.append(str(source.config.get("model_file", "")).removesuffix(".py"))
    while modules:
        file = f"{modules.pop()}.py"
        if file in store.files and file not in files:
            files[file] = read_whole(store, file)
            modules += [name.decode() for name in re.findall(rb"from \.(?: import )?(\w+)", files[file])]
    return dict(sorted(files.items()))


def stop_token_note(source: Checkpoint, files: dict[str, bytes]) -> str | None:
    tokenizer = _config(files, "tokenizer_config.json")
    token, added = tokenizer.get("eos_token"), tokenizer.get("added_tokens_decoder")
    text = token.get("content") if isinstance(token, dict) else token
    entries = added.items() if isinstance(added, dict) else ()
    stops = {
        "config.json": source.text_config.get("eos_token_id"),
        "generation_config.json": _config(files, "generation_config.json").get("eos_token_id"),
        "tokenizer_config.json": [
            n for n, entry in entries if isinstance(entry, dict) and entry.get("content") == text
        ],
    }
    ids = {file: sorted(re.findall(r"\d+", str(value)), key=int) for file, value in stops.items()}
    given = {file: ", ".join(found) for file, found in ids.items() if found}
    if len(set(given.values())) < 2:
        return None
    listed = "; ".join(f"{file} has {found}" for file, found in given.items())
    return f"Stop tokens (eos_token_id) disagree: {listed}. All are copied as they are."


def read_license(store: Store) -> dict[str, str]:
    """The licence fields of the source's model card."""
    card = read_whole(store, "README.md") if "README.md" in store.files else b""
    with suppress(yaml.YAMLError, ValueError):  # A broken card is no reason to refuse the weights.
        fields = re.findall(rb"(?m)^license(?:_name|_link)?:.*$", card.partition(b"\n---")[0])
        return {
            key: value
            for key, value in dict(yaml.safe_load(b"\n".join(fields)) or {}).items()
            if isinstance(value, str)
        }
    return {}


def _config(files: dict[str, bytes], file: str) -> dict[str, Any]:
    return parse_json(files[file], file) if file in files else {}

"""Pointing out a release whose files disagree on where a reply ends."""

import json
import re
from typing import Any

from ..documents import parse_json
from .checkpoint import Checkpoint


def stop_token_note(source: Checkpoint, side_files: dict[str, bytes]) -> str | None:
    generation = _config(side_files, "generation_config.json")
    tokenizer = _config(side_files, "tokenizer_config.json")
    declared = {
        "config.json": source.text_config.get("eos_token_id"),
        "generation_config.json": generation.get("eos_token_id"),
        "tokenizer_config.json": _ids_of_eos_token(tokenizer, side_files.get("tokenizer.json", b"")),
    }
    listed = {}
    for file, value in declared.items():
        if ids := re.findall(r"\d{1,18}", str(value)):
            listed[file] = ", ".join(sorted(ids, key=int))
    if len(set(listed.values())) < 2:
        return None
    details = "; ".join(f"{file} has {ids}" for file, ids in listed.items())
    return f"Stop tokens (eos_token_id) disagree: {details}. All are copied as they are."


def _ids_of_eos_token(tokenizer: dict[str, Any], vocabulary: bytes) -> list[str]:
    token = tokenizer.get("eos_token")
    if isinstance(token, dict):
        token = token.get("content")
    added = tokenizer.get("added_tokens_decoder")
    if not isinstance(added, dict):
        return _ids_among_added_tokens(token, vocabulary)
    return [number for number, entry in added.items() if isinstance(entry, dict) and entry.get("content") == token]


def _ids_among_added_tokens(token: Any, vocabulary: bytes) -> list[str]:
    """transformers 5 lists them only in tokenizer.json, which is too large to parse for one number."""
    quoted = json.dumps(token, ensure_ascii=False).encode(errors="replace")
    found = re.search(rb'"id":\s*(\d+),\s*"content":\s*' + re.escape(quoted), vocabulary)
    return [found[1].decode()] if found else []


def _config(side_files: dict[str, bytes], file: str) -> dict[str, Any]:
    return parse_json(side_files.get(file, b"{}"), file)

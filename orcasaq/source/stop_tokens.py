"""Pointing out a release whose files disagree on where a reply ends."""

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
        "tokenizer_config.json": _ids_of_eos_token(tokenizer),
    }
    listed = {}
    for file, value in declared.items():
        if ids := re.findall(r"\d{1,18}", str(value)):
            listed[file] = ", ".join(sorted(ids, key=int))
    if len(set(listed.values())) < 2:
        return None
    details = "; ".join(f"{file} has {ids}" for file, ids in listed.items())
    return f"Stop tokens (eos_token_id) disagree: {details}. All are copied as they are."


def _ids_of_eos_token(tokenizer: dict[str, Any]) -> list[str]:
    token = tokenizer.get("eos_token")
    if isinstance(token, dict):
        token = token.get("content")
    added = tokenizer.get("added_tokens_decoder")
    if not isinstance(added, dict):
        return []
    return [number for number, entry in added.items() if isinstance(entry, dict) and entry.get("content") == token]


def _config(side_files: dict[str, bytes], file: str) -> dict[str, Any]:
    return parse_json(side_files.get(file, b"{}"), file)

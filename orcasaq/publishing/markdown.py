"""Markdown in which names from checkpoints and policies stay text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$#!:@]")


def text(value: str) -> str:
    """For the middle of a line or a table cell."""
    visible = "".join(character if character.isprintable() else " " for character in value)
    return _MARKUP.sub(r"\\\g<0>", visible)


def hub_link(repo: str) -> str:
    return f"[{text(repo)}](https://huggingface.co/{quote(repo)})"


def code_block(language: str, code: str) -> str:
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)  # The code must not be able to close its block.
    # A file name that isn't UTF-8 arrives as surrogates, which can't be uploaded.
    encodable = code.encode(errors="replace").decode()
    return f"{fence}{language}\n{encodable.rstrip()}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---"] * len(headings)
    lines = []
    for row in (headings, rule, *rows):
        cells = " | ".join(map(str, row))
        lines.append(f"| {cells} |")
    return "\n".join(lines)

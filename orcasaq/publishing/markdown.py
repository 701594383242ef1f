"""Markdown in which names from checkpoints and policies stay text."""

import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote


def text(value: str) -> str:
    """For the middle of a line or a table cell."""
    visible = "".join(character if character.isprintable() else " " for character in value)
    return re.sub(r"[\\`*_\[\]<>|&~$#!:@]", r"\\\g<0>", visible)


def hub_link(repo: str) -> str:
    return f"[{text(repo)}](https://huggingface.co/{quote(repo)})"


def code_block(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    # A file name that isn't UTF-8 arrives as surrogates, which can't be uploaded.
    return f"{fence}{language}\n{code.rstrip().encode(errors='replace').decode()}\n{fence}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headings, ["---"] * len(headings), *rows))

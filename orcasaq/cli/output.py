"""Printing. Names come from checkpoints, so they are never read as markup or terminal codes."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import printable


def say(text: object = "") -> None:
    print(printable(text), flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 250
    console.print(table)

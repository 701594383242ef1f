"""The `quantization` of a build's config.json."""

from collections.abc import Iterable
from typing import Any

from ..formats.quant import Quant
from .entries import Entry
from .layout import Layout


def quantization_section(layout: Layout, default: Quant, entries: Iterable[Entry]) -> dict[str, Any]:
    """The default format, and an override for each module that has another.

    Those that only a rule takes in are listed too, so that the config alone gives the recipe.
    """
    section = default.config_entry()
    for tensor, quant in ((entry.tensor, entry.quant) for entry in entries):
        if quant is None or (quant == default and layout.is_marked(tensor)):
            continue
        if tensor.home is None:  # Older runtimes, which join less, know it under its own path.
            section[tensor.path] = quant.config_entry()
        section[layout.fused_path(tensor)] = quant.config_entry()
    return section

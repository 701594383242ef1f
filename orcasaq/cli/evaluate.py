"""`orcasaq eval`."""

from typing import Annotated, Any

from typer import Argument, Option

from ..defaults import EVALUATION_TOKENS, EVALUATION_WINDOW
from ..errors import size_text
from . import options
from .output import print_json, print_table, say

_HEADINGS = ("Build", "Size", "Perplexity", "Change", "Mean KL", "p99 KL", "Top-1 agreement")
_FIGURES = {"perplexity_change": "+.1%", "kl_mean": ".4f", "kl_p99": ".3f", "top1": ".1%"}  # With their formats.


def evaluate(
    builds: Annotated[
        list[str], Argument(metavar="BUILD...", help="MLX builds, as folders or Hub ids, or folders of widths.")
    ],
    source: Annotated[str, Option(help="The release that they were made from.")],
    text: options.Text = None,
    max_tokens: Annotated[int, Option(help="Use no more of the text than this.")] = EVALUATION_TOKENS,
    window: options.Window = EVALUATION_WINDOW,
    revision: options.Revision = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Measure perplexity, KL and top-1 agreement against the source."""
    from firefly_bridge import evaluate

    results = evaluate(
        builds, source, text, max_tokens=max_tokens, window=window, revision=revision, device=device, dtype=dtype
    )
    warnings = results[0]["warnings"]  # They are about the source, so every build has the same.
    if as_json:
        print_json({"warnings": warnings, "builds": results})
        return
    for warning in warnings:
        say(f"Warning: {warning}")
    print_table(_HEADINGS, map(_row, results))
    used = results[0]["text"]
    perplexity = results[0]["source_perplexity"]
    say(f"Source perplexity {perplexity:.2f} on {used['tokens']:,} tokens of {used['name']} text.")
    say(_about_intervals(results))


def _row(result: dict[str, Any]) -> list[str]:
    cells = [result["build"], size_text(result["tensor_bytes"]), f"{result['perplexity']:.2f}"]
    for key, form in _FIGURES.items():
        cell = f"{result[key]:{form}}"
        if interval := result[f"{key}_interval"]:
            low, high = interval
            cell += f" [{low:{form}}, {high:{form}}]"
        cells.append(cell)
    return cells


def _about_intervals(results: list[dict[str, Any]]) -> str:
    intervals = []
    for result in results:
        intervals += [result[f"{key}_interval"] for key in _FIGURES]
    if all(intervals):
        return "Intervals are 95%."
    if any(intervals):
        return "Intervals are 95%. A figure has none if the text was too short to show it vary."
    return "The text was too short for intervals. They need five windows that differ, or about 1,280 tokens."

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from . import options
from .output import print_json, print_table, say, size


def evaluate(
    builds: Annotated[list[Path], Argument(metavar="BUILD...", help="MLX builds, or folders of widths.")],
    source: Annotated[str, Option(help="The release that they were made from.")],
    text: options.Text = None,
    max_tokens: Annotated[int, Option(help="Use no more of the text than this.")] = 16384,
    revision: options.Revision = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Measure perplexity, KL and top-1 agreement against the source."""
    from firefly_bridge import evaluate

    results = evaluate(builds, source, text, max_tokens=max_tokens, revision=revision, device=device, dtype=dtype)
    if as_json:
        print_json({"builds": results})
        return
    rows = [
        (
            result["build"],
            size(result["tensor_bytes"]),
            f"{result['perplexity']:.2f}",
            *(
                _with_interval(result, *column)
                for column in (("perplexity_change", "+.1%"), ("kl_mean", ".4f"), ("kl_p99", ".3f"), ("top1", ".1%"))
            ),
        )
        for result in results
    ]
    print_table(("Build", "Size", "Perplexity", "Change", "Mean KL", "p99 KL", "Top-1 agreement"), rows)
    used, perplexity = results[0]["text"], results[0]["source_perplexity"]
    say(f"Source perplexity {perplexity:.2f} on {used['tokens']:,} tokens of {used['name']} text. Intervals are 95%.")


def _with_interval(result: dict[str, Any], key: str, form: str) -> str:
    low, high = result[f"{key}_interval"]
    return f"{result[key]:{form}} [{low:{form}}, {high:{form}}]"

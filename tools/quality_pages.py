"""What `tools.quality` compares with what, and the pages that say so."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from orcasaq.documents import write_atomically
from orcasaq.plots import frontier_plot

BASELINE = "orcasaq, nearest"
SIZED = "balanced, sized"
BEST = "--best"

Results = dict[str, dict[str, Any]]  # Evaluations, by the method's label and then the build's name.


class Case(NamedTuple):
    """Roundings of the same widths, in groups of 64. The first is the one to beat."""

    attention_bits: int
    expert_bits: int
    roundings: tuple[str, ...]


CASES = {
    "Experts at 2 bits, attention at 8": Case(8, 2, ("nearest", "search", "calibrated")),
    "Experts at 3 bits, attention at 6": Case(6, 3, ("search", "starved")),
}
# Each of these builds has no more bytes than the one that it is compared with.
RIVALS = {
    SIZED: {
        "as orcasaq 4bit": (BASELINE, "4bit"),
        **{f"as mlx-lm {name}": ("mlx-lm -q", name) for name in ("6bit", "5bit", "4bit", "3bit")},
        **{f"as {name}": ("mlx-lm mixed", name) for name in ("mixed_4_6", "mixed_3_6", "mixed_3_4")},
    },
    BEST: {f"as orcasaq {name}": (BASELINE, name) for name in ("4bit", "3bit", "2bit")},
}
BY_KIND = {BASELINE: "4bit", "orcasaq, search": "4bit", SIZED: "as orcasaq 4bit", BEST: "as orcasaq 4bit"}
_FIGURES = ("MB", "Mean KL [95%]", "Times lower", "Perplexity", "Top-1")


def write_docs(stem: Path, model: str, results: Results, by_kind: Results) -> None:
    first = results[BASELINE]["4bit"]
    methods = {label: builds for label, builds in results.items() if label not in CASES}
    blocks = [
        f"# KL against size: {model}",
        f"Written by `tools/quality.py`; [quality.md](quality.md) has the method. {first['text']['tokens']:,} tokens, "
        f"source perplexity {first['source_perplexity']:.2f}.",
        "A sized build's KL is so many times lower than that of the build that it is named for, and the others' than "
        f"that of `{BASELINE}` at the same base width.",
        f"![KL against size]({stem.name}.png)",
        _table(("Method", "Build", *_FIGURES), _method_rows(methods)),
    ]
    if CASES.keys() & results.keys():
        blocks += ["## Narrow and starved experts", _table(("Widths", "Rounding", *_FIGURES), _case_rows(results))]
    if by_kind:
        blocks += [
            "## By kind of text",
            f"Mean KL at the size of `{BASELINE}` at 4 bits, and how many times lower than that build's it is.",
            _table(("Text", "Tokens", "Source perplexity", *BY_KIND), _kind_rows(by_kind)),
        ]
    write_atomically(stem.with_suffix(".md"), ("\n\n".join(blocks) + "\n").encode())
    series = defaultdict(list)
    for label, builds in methods.items():
        for name in _largest_first(builds):
            series[label].append((builds[name]["tensor_bytes"], builds[name]["kl_mean"], ""))
    write_atomically(stem.with_suffix(".png"), frontier_plot(series))


def _table(headings: tuple[str, ...], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _largest_first(builds: dict[str, Any]) -> list[str]:
    return sorted(builds, key=lambda name: builds[name]["tensor_bytes"], reverse=True)


def _method_rows(results: Results) -> Iterator[list[str]]:
    for label, builds in results.items():
        for name in _largest_first(builds):
            rival = None  # Other tools' builds have no counterpart in the baseline.
            if label in RIVALS:
                rival_label, rival_name = RIVALS[label][name]
                rival = results[rival_label][rival_name]
            elif label.startswith("orcasaq"):
                rival = results[BASELINE][name]
            yield [label, name, *_figures(builds[name], rival)]


def _case_rows(results: Results) -> Iterator[list[str]]:
    for label, case in CASES.items():
        for rounding in case.roundings:
            name = "calibrated, starved" if rounding == "starved" else rounding
            yield [label, name, *_figures(results[label][rounding], results[label][case.roundings[0]])]


def _kind_rows(by_kind: Results) -> Iterator[list[str]]:
    tokens = 0
    for kind, results in by_kind.items():
        first = results[BASELINE]
        tokens += first["text"]["tokens"]
        kls = [results[label]["kl_mean"] for label in BY_KIND]
        yield [kind, f"{first['text']['tokens']:,}", f"{first['source_perplexity']:.2f}", *_with_gains(kls)]
    kls = [mean(results[label]["kl_mean"] for results in by_kind.values()) for label in BY_KIND]
    yield ["**all**", f"{tokens:,}", "", *_with_gains(kls)]


def _with_gains(kls: list[float]) -> list[str]:
    baseline, *others = kls
    return [f"{baseline:.4f}", *(f"{kl:.4f}, {baseline / kl:.1f}x" for kl in others)]


def _figures(result: dict[str, Any], rival: dict[str, Any] | None) -> list[str]:
    kl = result["kl_mean"]
    low, high = result["kl_mean_interval"]
    return [
        f"{result['tensor_bytes'] / 1e6:.1f}",
        f"{kl:.4f} [{low:.4f}, {high:.4f}]",
        f"{rival['kl_mean'] / kl:.2f}" if rival else "",
        f"{result['perplexity_change']:+.1%}",
        f"{result['top1']:.1%}",
    ]

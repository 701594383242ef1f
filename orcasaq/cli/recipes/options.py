"""Firefly's flags, and what the verbs share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ...errors import some
from ..options import Device as Device
from ..options import Dtype as Dtype
from ..output import print_table, say

if TYPE_CHECKING:
    from firefly_bridge.recipes.study import Study

Model = Annotated[str, Option("--model", "-m", help="A release: a folder or a Hub id.")]
Inputs = Annotated[Path, Option("--inputs", "-i", help="Firefly's .json, or .jsonl or .txt.")]
Reference = Annotated[Path, Option("--reference", "-r", help="A folder from `capture`.")]
Scheme = Annotated[str, Option(help="w8a8, int8wo, int4wo, or an MLX width such as mlx4.")]
GroupSize = Annotated[int | None, Option(help="[default: 32 for int4wo, 64 for MLX]")]
Rounding = Annotated[str, Option(help="For MLX schemes: search or nearest.")]
Strategy = Annotated[str, Option(help="isolated, marginal or, for quant-recipe's curve, greedy.")]
Granularity = Annotated[str, Option(help="layer, linear or role.")]
IncludePadding = Annotated[bool, Option("--include-padding", help="Count padded positions, as Firefly does.")]
MaxMeasurements = Annotated[int, Option(min=0, help="Refuse a search that takes more; 0 is no limit.")]
Eval = Annotated[Path | None, Option("--eval", help="Text for perplexity.  [default: built in]")]
Metric = Annotated[str, Option(help="perplexity, or module:function called with (model, tokenizer).")]
EvalMaxLength = Annotated[int, Option(min=2, help="Tokens of each evaluation text.")]
WithSensitivity = Annotated[bool, Option("--with-sensitivity", help="Also look for one dominant unit.")]
TopN = Annotated[int, Option(min=0, help="Rows to show.")]
Export = Annotated[Path | None, Option(help="Write the recipe, in Firefly's format.")]
ExportPolicy = Annotated[Path | None, Option(help="Write a policy for `convert` (MLX schemes).")]
ReportJson = Annotated[Path | None, Option(help="Write the full report here.")]


def save_report(path: Path | None, report: dict[str, Any]) -> None:
    from ...documents import json_bytes, write_atomically

    if path:
        write_atomically(path, json_bytes(report))


def print_findings(findings: list[dict[str, Any]], shown: int) -> None:
    signatures = dict.fromkeys(finding["signature"] for finding in findings)
    for signature in signatures:
        alike = [finding for finding in findings if finding["signature"] == signature]
        say(f"{signature}: {len(alike)} found")
        print_table(
            ("Where", "Evidence", "Treatment"),
            [(each["location"], each["explanation"], each["recommend"]) for each in alike[:shown]],
        )


def print_notes(study: "Study", policy: Path | None = None) -> None:
    for reason in dict.fromkeys(study.skipped.values()):
        say(f"Left in float, as {reason}: {some(name for name, its in study.skipped.items() if its == reason)}")
    if policy and policy.exists():
        rounding = getattr(study.scheme, "rounding", "search")
        say(f"To build it: orcasaq convert SRC -o OUT --policy {policy} --rounding {rounding}")

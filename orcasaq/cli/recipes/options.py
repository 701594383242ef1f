"""Firefly's flags."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..options import Device as Device
from ..options import Dtype as Dtype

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

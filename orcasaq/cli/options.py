"""Arguments that several verbs share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[str, Argument(metavar="SRC", help="A release: a folder or a Hub id.")]
Bits = Annotated[str | None, Option("--bits", "--q-bits", help="Base widths, such as 6,4,3,2.  [default: 4]")]
Policy = Annotated[
    str | None,
    Option(
        help="balanced, orcasaq, always-on, uniform, 2bit-lite, a YAML file, or a build's folder, Hub id or "
        "config.json.  [default: orcasaq for --bits of an FP8 MoE, else balanced]"
    ),
]
Mac = Annotated[str | None, Option(metavar="GB", help="The best build for each Mac, such as 128,256.")]
TargetSize = Annotated[str | None, Option(help="The best build under each size, such as 96GB,120GB.")]
Context = Annotated[
    str | None,
    Option(metavar="TOKENS", help="The context whose KV cache must fit too.  [default: 32768, or the model's limit]"),
]
GroupSize = Annotated[int | None, Option("--group-size", "--q-group-size", help="32, 64 or 128, for every matrix.")]
Mode = Annotated[
    str | None, Option("--mode", "--q-mode", help="affine, or mxfp4, nvfp4 or mxfp8 for the matrices of that width.")
]
BuildDtype = Annotated[str | None, Option(help="float16 (faster on M1 and M2) or bfloat16.  [default: the source's]")]
Mtp = Annotated[bool, Option(help="Keep multi-token prediction layers, in a family that keeps them.")]
Family = Annotated[Path | None, Option(help="A YAML file that describes the architecture.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hub source.")]
RuntimeCheck = Annotated[bool, Option(help="Ask the installed MLX runtime whether it would load the build.")]
_TEXT_FORMS = "a .txt, .jsonl, .json, .csv or .parquet file, a folder, or hf://datasets/OWNER/NAME/FILE"
Calib = Annotated[str | None, Option(help=f"Calibration text: {_TEXT_FORMS}.  [default: built in]")]
Device = Annotated[str, Option("--device", "-d", help="Where the model runs: auto, cuda, mps or cpu.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
Text = Annotated[str | None, Option(help=f"Evaluation text: {_TEXT_FORMS}.  [default: built in]")]
Window = Annotated[int, Option(help="How many tokens the model sees together.")]
Dtype = Annotated[str, Option(help="The arithmetic: auto (float32), bfloat16 or float16.")]

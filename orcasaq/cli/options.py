"""Arguments that several verbs share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[str, Argument(metavar="SRC", help="A release: a folder or a Hub id.")]
Bits = Annotated[str | None, Option(help="Base widths, such as 6,4,3,2.  [default: 4]")]
Policy = Annotated[str | None, Option(help="orcasaq (the default), always-on, uniform, 2bit-lite, or a YAML file.")]
TargetSize = Annotated[str | None, Option(help="The best build under a size such as 96GB, in place of --bits.")]
Family = Annotated[Path | None, Option(help="A YAML file that describes the architecture.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of a Hub source.")]
RuntimeCheck = Annotated[bool, Option(help="Ask the installed MLX runtime whether it would load the build.")]
Calib = Annotated[Path | None, Option(help="Calibration text (.txt, .jsonl, .json).  [default: built in]")]
Device = Annotated[str, Option("--device", "-d", help="Where the model runs: auto, cuda, mps or cpu.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
Text = Annotated[Path | None, Option(help="Evaluation text (.txt, .jsonl, .json).  [default: built in]")]
Dtype = Annotated[str, Option(help="float32, bfloat16, float16, or auto (float32 if a layer is under 4 GiB).")]

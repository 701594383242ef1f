"""`orcasaq firefly`: Firefly's verbs and flags."""

import typer

from . import diagnose, search, steps

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Firefly's recipe and diagnosis tools, for MoE and FP8 models too.",
)
for _verb in (
    search.quant_sensitivity,
    search.quant_recipe,
    diagnose.capture,
    diagnose.quant_diff,
    diagnose.quant_diagnose,
    diagnose.quant_salience,
    steps.quant_step,
    steps.quant_auto,
):
    app.command()(_verb)

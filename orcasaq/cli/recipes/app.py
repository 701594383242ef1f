"""The `orcasaq firefly` command. Each verb imports the bridge itself, as other commands must start without torch."""

import typer

from . import diagnose, search, steps

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Firefly's recipe and diagnosis tools, for MoE and FP8 models too.",
)
app.command()(search.quant_sensitivity)
app.command()(search.quant_recipe)
app.command()(diagnose.capture)
app.command()(diagnose.quant_diff)
app.command()(diagnose.quant_diagnose)
app.command()(diagnose.quant_salience)
app.command()(steps.quant_step)
app.command()(steps.quant_auto)

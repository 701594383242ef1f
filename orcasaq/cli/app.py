"""The `orcasaq` command."""

import errno
import gc
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..errors import OrcaError, OverBudget, naming_extras, printable
from . import audit, convert, evaluate, plan, publish, verify
from .recipes.app import app as firefly

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(plan.plan)
app.command()(convert.convert)
app.command()(verify.verify)
app.command()(publish.publish)
app.command("eval")(evaluate.evaluate)
app.command()(audit.audit)
app.add_typer(firefly, name="firefly")


@app.callback(invoke_without_command=True)
def orcasaq(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Convert FP8 mixture-of-experts releases to mixed-precision MLX builds."""
    if show_version:
        print(version("orcasaq"))
        raise typer.Exit


def main() -> None:
    # Imports and plans make many objects that live to the end; scanning them costs a third of start-up.
    gc.set_threshold(200_000)
    try:
        with naming_extras():
            app(prog_name="orcasaq")
    except (OrcaError, OSError) as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = ". Free some disk space and run the same command to carry on" if full else ""
        print(printable(f"Error: {error}{advice}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, OverBudget) else 1)
    finally:
        gc.freeze()

"""The `orcasaq` command."""

import errno
import gc
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..errors import OrcaError, OverBudget, naming_extras, printable
from . import audit, convert, evaluate, plan, publish, verify
from .recipes.app import app as firefly

_INTERRUPTED = 130  # What typer exits with after Ctrl-C.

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
    except SystemExit as leaving:
        if leaving.code == _INTERRUPTED:  # Python would wait for huggingface_hub's threads to finish their uploads.
            sys.stdout.flush()
            os._exit(_INTERRUPTED)
        raise
    finally:
        gc.freeze()

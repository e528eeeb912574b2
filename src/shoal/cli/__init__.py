"""The `shoal` command. Exit codes: 0 fine, 1 the run failed, 2 bad usage or input, 3 a finding such as a hang."""

import sys
from typing import Annotated

import typer

from shoal import __version__
from shoal.cli._bench import bench
from shoal.cli._diagnose import diagnose
from shoal.cli._doctor import doctor
from shoal.cli._help import with_plain_help
from shoal.cli._predict import predict_app
from shoal.cli._report import report
from shoal.cli._reproduce import reproduce
from shoal.cli._watch import watch
from shoal.errors import ShoalError, UsageError

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_app.add_typer(bench)
_app.command()(report)
_app.add_typer(predict_app, name="predict")
_app.command(context_settings={"allow_interspersed_args": False})(watch)
_app.command()(diagnose)
_app.command()(reproduce)
_app.command("replay", hidden=True)(reproduce)  # an old spelling
_app.command()(doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shoal {__version__}")
        raise typer.Exit


@_app.callback()
def _shoal(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The communication layer of distributed deep learning."""


def main() -> None:
    try:
        with_plain_help(typer.main.get_command(_app))(prog_name="shoal")
    except ShoalError as error:
        print(f"shoal: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)

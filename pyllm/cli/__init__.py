"""The `pyllm` command. `rich` is slow to import, so it is imported only where something is drawn."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from pyllm.cli.batch import batch
from pyllm.cli.bench import bench
from pyllm.cli.diff import diff
from pyllm.cli.doctor import doctor
from pyllm.cli.embed import embed
from pyllm.cli.failures import reported
from pyllm.cli.groups import flattened
from pyllm.cli.info import info
from pyllm.cli.machine import version
from pyllm.cli.making import convert, quantize
from pyllm.cli.measuring import imatrix, perplexity
from pyllm.cli.profile import profile
from pyllm.cli.run import run
from pyllm.cli.serve import serve
from pyllm.cli.trace import trace

_COMMANDS: list[Callable[..., None]] = [run, serve, embed, batch, info, bench]
_COMMANDS += [convert, quantize, imatrix, perplexity, trace, diff, profile, doctor]


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command line, by default that of the process, and exits."""
    application()(arguments, prog_name="pyllm")


def application() -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_common)
    for command in _COMMANDS:
        app.command()(reported()(flattened(command)))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"pyllm {version()}")
        raise typer.Exit


def _common(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run open language models, from GGUF or Hugging Face files."""

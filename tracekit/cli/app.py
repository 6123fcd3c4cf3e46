"""The commands, gathered under `tracekit`."""

from collections.abc import Sequence
from copy import copy
from typing import Annotated

import typer

from tracekit.cli.commands import (
    batch,
    convert,
    info,
    latency,
    open_trace,
    outliers,
    profile,
    query,
    record_script,
    report,
)
from tracekit.version import VERSION

app = typer.Typer(
    name="tracekit",
    help="Read xentrace, perf.data and pcap files together, on one timeline.",
    epilog="Example: tracekit convert incident/ -o incident.pftrace",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_READING = (convert, open_trace, info, query, latency, profile, report, batch, outliers)
for module in (*_READING, record_script):
    app.command(module.NAME, epilog=f"Example: {module.EXAMPLE}")(module.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tracekit {VERSION}")
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def app_for(arguments: Sequence[str]) -> typer.Typer:
    """Leave out the commands that are not run: Typer builds every one's flags at each start."""
    narrowed = copy(app)
    named = [each for each in app.registered_commands if each.name in arguments[:1]]
    narrowed.registered_commands = named or app.registered_commands
    return narrowed

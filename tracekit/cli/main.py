"""The `tracekit` command."""

import gc
import sys
from typing import Annotated, NoReturn

import typer

from tracekit.cli import batch, convert, info, latency, open_trace, outliers, profile, query, report
from tracekit.cli.process import prepare_process
from tracekit.cli.terminal import print_error
from tracekit.model.errors import TracekitError, UsageError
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
for module in (convert, open_trace, info, query, latency, profile, report, batch, outliers):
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


def main() -> None:
    prepare_process()
    try:
        app()
    except UsageError as error:
        _fail(str(error), 2)
    except TracekitError as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("out of memory; select less with --only, --skip, --start or --end", 1)
    except OSError as error:
        _fail(f"{error.filename or 'output'}: {error.strerror or error}", 1)
    finally:
        # Spares the interpreter a last scan of every object on its way out.
        gc.freeze()


def _fail(message: str, status: int) -> NoReturn:
    print_error(message)
    sys.exit(status)

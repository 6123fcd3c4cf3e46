"""The `tracekit` command."""

import logging
import os
import signal
import sys
from types import FrameType
from typing import Annotated, NoReturn

import typer

from tracekit.cli import batch, convert, info, outliers, query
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
for module in (convert, info, query, batch, outliers):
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
    _prepare_process()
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


class _WithoutPandas:
    """Arrow imports pandas wherever it is installed, which takes longer than most conversions."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name != "pandas":
            return
        importer = sys._getframe(1)
        while importer.f_back and importer.f_code.co_filename.startswith("<frozen importlib"):
            importer = importer.f_back
        # A plug-in that imports pandas itself still gets it.
        if importer.f_globals.get("__name__", "").startswith(("tracekit.", "pyarrow")):
            raise ModuleNotFoundError("tracekit does not use pandas", name=name)


def _prepare_process() -> None:
    # Nothing here gains from BLAS threads, and starting them takes time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.meta_path.insert(0, _WithoutPandas())
    logging.basicConfig(format="warning: %(message)s")
    signal.signal(signal.SIGTERM, _exit_in_order)
    signal.signal(signal.SIGHUP, _exit_in_order)


def _exit_in_order(number: int, frame: FrameType | None) -> NoReturn:
    """Leave through every `finally`, so that temporary files are removed."""
    sys.exit(128 + number)


def _fail(message: str, status: int) -> NoReturn:
    print_error(message)
    sys.exit(status)

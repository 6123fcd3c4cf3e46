"""The `tracekit` process: its start, and how failures end it."""

import signal
import sys
from typing import NoReturn

from tracekit.cli.process import prepare_process
from tracekit.errors import TracekitError, UsageError, check_temporary_folder


def main() -> None:
    prepare_process()
    try:
        from tracekit.cli.app import app

        check_temporary_folder()
        app()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except UsageError as error:
        _fail(str(error), 2)
    except TracekitError as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail(
            "out of memory; lower --memory, or select less with --only, --skip, --start or --end", 1
        )
    except OSError as error:
        _fail(f"{error.filename or 'output'}: {error.strerror or error}", 1)


def _fail(message: str, status: int) -> NoReturn:
    from tracekit.cli.terminal import print_error

    print_error(message)
    sys.exit(status)

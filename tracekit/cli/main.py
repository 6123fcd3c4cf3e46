"""The `tracekit` process: its settings, and how failures end it. The API changes none of this."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

from tracekit.errors import TracekitError, UsageError, check_temporary_folder

# The parameters of glibc's mallopt.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def main() -> None:
    _prepare_process()
    try:
        from tracekit.cli.app import app_for

        check_temporary_folder()
        app_for(sys.argv[1:])()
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


def _prepare_process() -> None:
    """Call before importing NumPy or Arrow."""
    # Nothing here gains from BLAS threads, and starting them takes time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports make most of our objects, and at the default rate are scanned many times over.
    gc.set_threshold(200_000)
    # Nor is there any use in scanning them on the way out.
    atexit.register(gc.freeze)
    _reuse_freed_memory()
    _make_streams_writable()
    logging.basicConfig(format="warning: %(message)s")
    signal.signal(signal.SIGTERM, _exit_in_order)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _exit_in_order)


def _make_streams_writable() -> None:
    """A stream may be closed, or have an encoding that lacks some characters."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _reuse_freed_memory() -> None:
    """Have NumPy and Arrow share one heap that keeps its pages, as fresh ones each cost a fault."""
    if "CS_GNU_LIBC_VERSION" not in os.confstr_names:
        return
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        mallopt(_M_ARENA_MAX, 1)


def _exit_in_order(number: int, frame: FrameType | None) -> NoReturn:
    """Leave through every `finally`, so that temporary files are removed."""
    sys.exit(128 + number)

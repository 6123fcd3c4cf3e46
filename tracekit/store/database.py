"""The process's one DuckDB database. Opening one costs far more than a connection to it."""

import os
import secrets
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import TypeVar

import duckdb

from tracekit.model.errors import TracekitError
from tracekit.model.parallel import usable_cores

SQL_MEMORY_LIMIT = "400MB"

_T = TypeVar("_T")


def connect() -> duckdb.DuckDBPyConnection:
    """Return a new connection, with its own temporary views."""
    return _database(os.getpid()).cursor()


def interruptibly(connection: duckdb.DuckDBPyConnection, work: Callable[[], _T]) -> _T:
    """Run `work` on another thread, so that this one can stop it on Ctrl-C.

    Left to itself, DuckDB finishes the task in hand first, or turns the signal into a RuntimeError.
    """
    with ThreadPoolExecutor(1) as worker:
        running = worker.submit(work)
        try:
            return running.result()
        finally:
            while not running.done():
                connection.interrupt()
                wait([running], timeout=0.05)


def quoted(identifier: str) -> str:
    return '"' + identifier.replace('"', '""') + '"'


def query_failed(error: Exception) -> TracekitError:
    """Put DuckDB's message on one line, without its copy of the query."""
    message = " ".join(str(error).split("\nLINE ")[0].split())
    return TracekitError(f"the query failed: {message}")


@cache
def _database(pid: int) -> duckdb.DuckDBPyConnection:
    """A forked process must not use its parent's database, hence `pid`."""
    spill_folder = Path(tempfile.gettempdir(), f"tracekit-{pid}-{secrets.token_hex(8)}")
    return duckdb.connect(
        config={
            "memory_limit": SQL_MEMORY_LIMIT,
            "threads": usable_cores(),
            "temp_directory": str(spill_folder),
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
        }
    )

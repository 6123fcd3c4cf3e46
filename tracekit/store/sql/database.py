"""The process's DuckDB databases. Opening one costs far more than a connection to it."""

import os
import secrets
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import TypeVar

import duckdb

from tracekit.columns.budget import MB, own_limits, threads_within, working_bytes
from tracekit.errors import TracekitError

# A query outside the budget leaves the rest of the machine to our tables and to other programs.
_MACHINE_SHARE = 0.7

_T = TypeVar("_T")


def connect(budgeted: bool = True) -> duckdb.DuckDBPyConnection:
    """Return a new connection, with its own temporary views.

    It works within the memory budget, or else with what the machine has.
    """
    memory = working_bytes()
    if not budgeted:
        memory = max(memory, int(own_limits().memory * _MACHINE_SHARE))
    connection = _database(os.getpid(), memory, threads_within(memory)).cursor()
    # DuckDB takes a stream for a few rows, and would then run an ASOF join as a nested loop.
    return connection.execute("set asof_loop_join_threshold = 0")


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
def _database(pid: int, memory: int, threads: int) -> duckdb.DuckDBPyConnection:
    """A forked process must not use its parent's database, hence `pid`."""
    spill_folder = Path(tempfile.gettempdir(), f"tracekit-{pid}-{secrets.token_hex(8)}")
    return duckdb.connect(
        config={
            "memory_limit": f"{memory // MB}MB",
            "threads": threads,
            "temp_directory": str(spill_folder),
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
        }
    )

"""The memory and the cores that this process may use, and how the memory is divided."""

import os
import re
from decimal import Decimal
from functools import cache
from typing import NamedTuple

MB, GB = 10**6, 10**9

# Python, its libraries and the batches in flight take this much, whatever the input.
_OVERHEAD = 200 * MB
# The smallest budget in which a busy server's capture was measured to convert.
SMALLEST_BUDGET = 400 * MB
# DuckDB's manual asks for 125 MB a thread. Our chunks of decoding need about the same.
_BYTES_PER_THREAD = 125 * MB
# Unless told otherwise, DuckDB takes this share of the memory that it finds.
_DUCKDB_SHARE = 0.8

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes)?", re.IGNORECASE)

_chosen: int | None = None
_sharing_processes = 1


class Limits(NamedTuple):
    memory: int
    cores: int


def parse_size(value: object) -> int:
    """Turn `2GB`, `512MiB`, `1.5g` or a number into bytes."""
    if not (match := _SIZE.fullmatch(str(value).strip())):
        raise ValueError("give a size with its unit, such as 2GB or 512MiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def set_budget(memory: int | None, processes: int = 1) -> None:
    """Set the budget of `processes` workers, of which this is one. None is the default."""
    global _chosen, _sharing_processes
    _chosen, _sharing_processes = memory, processes


def chosen_budget() -> int | None:
    return _chosen


def budget() -> int:
    """Return this process's budget in bytes.

    The default is 1 GB, more on a large machine, and never over half of a small one.
    """
    if _chosen is not None:
        return max(_chosen // _sharing_processes, SMALLEST_BUDGET)
    memory = own_limits().memory
    return max(min(max(GB, memory // 32), memory // 2), SMALLEST_BUDGET)


def table_bytes() -> int:
    """Return how much of all tables stays in memory. The rest spills."""
    return (budget() - _OVERHEAD) // 8


def working_bytes() -> int:
    """Return the room for the stage that is running: decoding, following packets, or a query.

    What is left of the budget covers the pages that allocators hold on to.
    """
    return (budget() - _OVERHEAD) // 2


def chunk_bytes(usual: int, whole: int) -> int:
    """Return how much of an input to decode at once: twice the `usual`, if both have the room.

    Each batch costs every later stage a fixed price for each column, so fewer are faster.
    """
    return 2 * usual if whole > 8 * usual and budget() >= GB else usual


def threads_within(memory: int) -> int:
    return max(1, min(own_limits().cores, memory // _BYTES_PER_THREAD))


def default_workers() -> int:
    """Return how many worker processes there are cores and memory for."""
    memory = _chosen or machine_limits().memory // 2
    return max(1, min(machine_limits().cores, memory // SMALLEST_BUDGET))


def visible_cores() -> int:
    """Return this process's share of the cores that it may run on, ignoring any CPU quota."""
    return max(1, _affinity() // _sharing_processes)


def own_limits() -> Limits:
    """Return this process's share of the machine."""
    memory, cores = machine_limits()
    return Limits(memory // _sharing_processes, max(1, cores // _sharing_processes))


@cache
def machine_limits() -> Limits:
    """Return the limits of the machine, or of our cgroup or Slurm job, as DuckDB finds them.

    Loading DuckDB takes 0.1 s, so small jobs avoid asking.
    """
    import duckdb

    with duckdb.connect() as connection:
        settings = "select current_setting('memory_limit'), current_setting('threads')"
        [(memory, threads)] = connection.sql(settings).fetchall()
    return Limits(int(parse_size(memory) / _DUCKDB_SHARE), min(threads, _affinity()))


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

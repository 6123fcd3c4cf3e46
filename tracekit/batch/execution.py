"""Where the work on an archive runs: in local processes, or on Dask `distributed`."""

import logging
import multiprocessing
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from tracekit.batch.workers import Failure, Item, LocalWorkers, Result
from tracekit.columns.budget import chosen_budget, default_workers
from tracekit.errors import TracekitError, describe_fault
from tracekit.version import VERSION

# A forked worker is warm at once. Only Linux's system libraries are safe to fork.
_QUICKEST_START = "fork" if sys.platform == "linux" else "spawn"
_CONNECT_SECONDS = 10

_logger = logging.getLogger("tracekit")
_of_this_thread = threading.local()


@dataclass(frozen=True)
class Execution:
    """Where work runs: on a Dask `scheduler`, or else in `jobs` processes, or as many as fit."""

    jobs: int | None = None
    scheduler: str | None = None
    timeout: float | None = None

    def run(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Generator[tuple[Item, Result | Failure], None, None]:
        """As `LocalWorkers.run`. Closing the generator stops the workers."""
        if items:
            with closing(self._start(len(items))) as workers:
                yield from workers.run(function, items, self.timeout)

    def _start(self, item_count: int) -> "LocalWorkers | ClusterWorkers":
        if self.scheduler is not None:
            return ClusterWorkers(self.scheduler)
        processes = min(self.jobs or default_workers(), item_count)
        return LocalWorkers(processes, processes, chosen_budget(), _QUICKEST_START)


class ClusterWorkers:
    """A Dask cluster, used as `LocalWorkers` is. It gives a lost worker's items to the others."""

    def __init__(self, address: str) -> None:
        try:
            self._dask = import_module("distributed")
        except ImportError as error:
            raise TracekitError(
                "--scheduler needs Dask; install tracekit with its extra `cluster`, "
                "or run `pip install distributed`"
            ) from error
        # Dask logs a traceback for each failure that we then explain in a line.
        noisy = logging.getLogger("distributed")
        noisy.handlers, noisy.propagate = [logging.NullHandler()], False
        try:
            self._client = self._dask.Client(
                address, timeout=_CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise TracekitError(
                f"cannot reach a scheduler at {address} ({describe_fault(error)}); "
                "give the address that `dask scheduler` prints"
            ) from error

    def run(
        self, function: Callable[[Item], Result], items: Sequence[Item], timeout: float | None
    ) -> Iterator[tuple[Item, Result | Failure]]:
        if not self._client.nthreads():
            _logger.warning("the scheduler has no workers yet; waiting for `dask worker`")
        # Bound in a partial, an item is opaque to Dask, which would look inside an argument.
        run = partial(_run_isolated, VERSION, chosen_budget(), function, timeout)
        tasks = [partial(run, item) for item in items]
        futures = [self._client.submit(task, pure=False) for task in tasks]
        item_of = dict(zip(futures, items, strict=True))
        finished = self._dask.as_completed(
            futures, loop=self._client.loop, with_results=True, raise_errors=False
        )
        for future, outcome in finished:
            if future.status == "error":
                outcome = Failure(f"the cluster could not run it ({describe_fault(outcome[1])})")
            elif isinstance(outcome, BaseException):
                raise TracekitError("the scheduler was lost; start it, and run this again")
            yield item_of[future], outcome

    def close(self) -> None:
        self._client.close()


def _run_isolated(
    version: str,
    memory: int | None,
    function: Callable[[Item], Result],
    timeout: float | None,
    item: Item,
) -> Result | Failure:
    """Run on a Dask thread, which can be neither stopped nor crashed: so it keeps a process."""
    if version != VERSION:
        return Failure(f"a worker has tracekit {VERSION}, not {version}; install the same on all")
    pools: dict[int | None, LocalWorkers] = vars(_of_this_thread).setdefault("pools", {})
    if memory not in pools:
        while pools:
            pools.popitem()[1].close()
        # Python forbids a daemon to have children lest they outlive it, which ours do not.
        multiprocessing.current_process().daemon = False
        threads = import_module("distributed").get_worker().state.nthreads
        pools[memory] = LocalWorkers(1, threads, memory, "spawn")
    ((_, outcome),) = pools[memory].run(function, [item], timeout)
    return outcome

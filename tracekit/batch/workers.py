"""Worker processes. One that crashes or hangs costs only the item that it was working on."""

import gc
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tracekit.columns.budget import set_budget
from tracekit.errors import TracekitError, describe_fault

Item = TypeVar("Item")
Result = TypeVar("Result")

_POLL_SECONDS = 1


@dataclass(frozen=True)
class Failure:
    """Why an item has no result, in one line."""

    reason: str


class LocalWorkers:
    """A pool of processes. `sharing` workers, these included, share the machine and `memory`."""

    def __init__(self, processes: int, sharing: int, memory: int | None, start_method: str) -> None:
        from pebble import ProcessPool

        self._processes = processes
        self._scratch = Path(tempfile.mkdtemp(prefix="tracekit-"))
        self._new_pool = partial(
            ProcessPool,
            processes,
            initializer=_prepare_worker,
            initargs=(self._scratch, sharing, memory),
            context=multiprocessing.get_context(start_method),
        )
        self._pool: Any = self._new_pool()

    def run(
        self, function: Callable[[Item], Result], items: Sequence[Item], timeout: float | None
    ) -> Iterator[tuple[Item, Result | Failure]]:
        """Yield each item with its outcome, as they finish. `timeout` is in seconds per item."""
        waiting = deque((item, True) for item in items)
        running: dict[Future[Any], tuple[Item, bool]] = {}
        while waiting or running:
            with suppress(RuntimeError):  # How a broken pool refuses work.
                while waiting and len(running) < 2 * self._processes:
                    future = self._pool.schedule(_attempt, (function, waiting[0][0]), {}, timeout)
                    running[future] = waiting.popleft()
            for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                if not isinstance(future.exception(), BrokenProcessPool):
                    yield running.pop(future)[0], _outcome(future, timeout)
            # A worker that dies between two items breaks the pool, through no fault of theirs.
            if not self._pool.active:
                self._stop_pool()
                self._pool = self._new_pool()
                for item, may_retry in running.values():
                    if may_retry:
                        waiting.append((item, False))
                    else:
                        yield item, Failure("its worker died twice; run it again")
                running.clear()

    def close(self) -> None:
        self._stop_pool()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _stop_pool(self) -> None:
        self._pool.stop()
        self._pool.join()


def _attempt(function: Callable[[Item], Result], item: Item) -> Result | Failure:
    try:
        return function(item)
    except TracekitError as error:
        return Failure(str(error))
    except MemoryError:
        return Failure("out of memory; run fewer --jobs")
    except Exception as error:
        return Failure(f"unexpected failure ({describe_fault(error)}); please report it")
    finally:
        # A trace's columns are few objects but many bytes, so they never trigger a collection.
        gc.collect(1)


def _outcome(future: Future[Any], timeout: float | None) -> Any:
    error = future.exception()
    if error is None:
        return future.result()
    if isinstance(error, TimeoutError):
        return Failure(f"it was stopped after {timeout:g} s; raise --timeout")
    status = getattr(error, "exitcode", None)
    if status is None:
        return Failure(f"its worker failed ({describe_fault(error)}); run it again")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return Failure(f"its worker died ({cause}); if memory ran out, run fewer --jobs")


def _prepare_worker(scratch: Path, sharing: int, memory: int | None) -> None:
    # Stdout is for results, and a forked stream may be locked by a thread that is gone.
    sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    set_budget(memory, sharing)
    gc.freeze()
    for folder in scratch.iterdir():
        if not _is_running(int(folder.name)):
            shutil.rmtree(folder, ignore_errors=True)
    own = scratch / str(os.getpid())
    own.mkdir(exist_ok=True)
    tempfile.tempdir = str(own)
    threading.Thread(target=_die_with_parent, args=(scratch,), daemon=True).start()


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _die_with_parent(scratch: Path) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)

"""Using several cores on a stream of chunks. NumPy, Arrow and our kernels release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

from tracekit.columns.budget import threads_within, visible_cores, working_bytes

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread holds a chunk in memory, and beyond a few they only queue for the GIL.
MAX_THREADS = 4


def chunk_threads() -> int:
    """Return how many chunks to work on at once. Two fit any limits, so those are not looked up."""
    visible = visible_cores()
    return visible if visible <= 2 else min(threads_within(working_bytes()), MAX_THREADS)


def ordered_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    most_threads: int = MAX_THREADS,
    ahead: int = 0,
) -> Iterator[Result]:
    """Like `map`, but on worker threads and a few items ahead.

    `items` is advanced, and results are yielded in order, on the caller's thread. Where results
    are small and items differ in length, running further `ahead` keeps the threads busy.
    """
    rest = iter(items)
    head = list(islice(rest, 2))
    if len(head) < 2 or chunk_threads() == 1:
        yield from map(function, chain(head, rest))
        return
    threads = min(most_threads, chunk_threads())
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque(pool.submit(function, item) for item in head)
        head.clear()
        try:
            for item in rest:
                running.append(pool.submit(function, item))
                if len(running) > max(threads, ahead):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            for unwanted in running:
                unwanted.cancel()


def made_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Advance `items`, none of which is None, on a thread of its own and one item ahead."""
    if chunk_threads() == 1:
        yield from items
        return
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(next, items, None)
        while (item := following.result()) is not None:
            following = pool.submit(next, items, None)
            yield item


def consume_behind(consume: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `consume` on each item in order, on a thread of its own, while the next are made."""
    for _ in ordered_map(consume, items, most_threads=1):
        pass

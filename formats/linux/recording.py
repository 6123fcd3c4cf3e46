"""What a reader knows about a recording beside its hits, and what an interpreter must offer."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, Mask, null_if_negative
from tracekit.columns.intervals import History
from tracekit.columns.rows import NO_ROWS, Fields, changes, join, take
from tracekit.columns.strings import Names
from tracekit.formats.linux.hits import Hits
from tracekit.model.reading import Capture, Sink

IDLE_TID = 0
# Linux can be built for at most 8,192 CPUs. A far higher number is damage.
MAX_CPUS = 1 << 16
# About 146 years. A later time is damage, and would overflow on its way to the timeline.
MAX_TIME = 1 << 62


class Threads:
    """Each thread's name and process over time. It also lists the threads that tables mention."""

    def __init__(self, changes: Iterable[tuple[int, int, int, str | None]]) -> None:
        """Each change is a tid, a time, and the pid and name that it has from then on."""
        self.names = Names()
        changes = [(IDLE_TID, -1, IDLE_TID, "swapper"), *changes]
        coded = [(*change, self.names.code(name)) for *change, name in changes]
        tids, times, pids, names = np.array(coded, np.int64).T
        self._pids = History(tids, times, pids.astype(np.int32))
        self._names = History(tids, times, names.astype(np.int32))
        # The time, pid and name with which each thread was last mentioned.
        self._mentioned: dict[int, tuple[int, int, int]] = {}

    def pids_at(self, tids: Array, times: Int64s) -> Array:
        return self._pids.at(tids, times)

    def names_at(self, tids: Array, times: Int64s) -> Array:
        """Return codes in `names`. Any thread may call this."""
        return self._names.at(tids, times)

    def mention(self, times: Int64s, pids: Array, tids: Array, names: Array) -> None:
        """Note the threads of some rows, which are in time order."""
        ends_run = np.ones(len(tids), np.bool_)
        ends_run[:-1] = tids[1:] != tids[:-1]
        rows = np.flatnonzero(ends_run & (tids >= 0))[::-1]
        rows = rows[np.unique(tids[rows], return_index=True)[1]]
        columns = (column[rows].tolist() for column in (tids, times, pids, names))
        for tid, time, pid, name in zip(*columns, strict=True):
            mentions = (time, pid, name), self._mentioned.get(tid, (-1, -1, -1))
            old, new = sorted(mentions)
            self._mentioned[tid] = (
                new[0],
                new[1] if new[1] >= 0 else old[1],
                new[2] if new[2] >= 0 else old[2],
            )

    def known(self) -> dict[int, tuple[int, str | None]]:
        """Return the last pid and name of each thread that has been mentioned."""
        return {
            tid: (pid, self.names[name] if name >= 0 else None)
            for tid, (_, pid, name) in self._mentioned.items()
        }

    def finish(self, sink: Sink, cgroups: "Cgroups") -> None:
        if self._mentioned:
            rows = [(tid, *last) for tid, last in sorted(self._mentioned.items())]
            tids, times, pids, names = np.array(rows, np.int64).T.copy()
            ids = {"pid": null_if_negative(pids), "tid": null_if_negative(tids)}
            texts = {"comm": self.names.column(names), "cgroup": cgroups.at(tids, times)}
            sink.emit("_threads", ids | texts)


class Cgroups:
    """Each thread's cgroup over time, as codes in `paths`.

    A sample shows the cgroup of the thread that runs. That holds until another is seen, and the
    first holds from the start.
    """

    def __init__(self, paths: Names | None = None) -> None:
        self.paths = paths or Names()
        self._moves = dict.fromkeys(("tid", "time", "cgroup"), NO_ROWS)
        self._history = History(*self._moves.values())

    def see(self, tids: Array, times: Int64s, cgroups: Array) -> None:
        """Take a window's samples in time order, before its hits are interpreted."""
        if not (known := (cgroups >= 0) & (tids >= 0)).any():
            return
        seen = join([self._moves, take({"tid": tids, "time": times, "cgroup": cgroups}, known)])
        seen = take(seen, np.argsort(seen["tid"], kind="stable"))
        is_first = changes(seen["tid"])
        seen["time"][is_first] = -1
        self._moves = take(seen, is_first | changes(seen["cgroup"]))
        self._history = History(*self._moves.values())

    def at(self, tids: Array, times: Int64s) -> pa.DictionaryArray | None:
        return self.column(self._history.at(tids, times))

    def column(self, cgroups: Array) -> pa.DictionaryArray | None:
        return self.paths.column(cgroups) if self.paths.all else None


class Gaps:
    """The times in which a CPU's records were lost, sorted by start. CPU -1 is unknown."""

    def __init__(self, starts: Int64s, ends: Int64s, cpus: Array) -> None:
        order = np.argsort(starts, kind="stable")
        self.starts, self.cpus = starts[order], cpus[order]
        self._reach = np.append(np.maximum.accumulate(ends[order]), -1)
        self._latest_start = History(cpus, starts, starts)

    def __len__(self) -> int:
        return len(self.starts)

    def cover(self, times: Int64s) -> Mask:
        """Tell which times lie inside a gap of any CPU."""
        covered: Mask = times < self._reach[np.searchsorted(self.starts, times) - 1]
        return covered

    def interrupt(self, cpus: Array, starts: Int64s, ends: Int64s) -> Mask:
        """Tell which intervals have a gap of their CPU, or of an unknown one, begin in them."""
        own, unknown = (self._latest_start.at(c, ends - 1) for c in (cpus, np.full(len(cpus), -1)))
        interrupted: Mask = np.maximum(own, unknown) >= starts
        return interrupted


def _no_symbols(addresses: Array, times: Int64s) -> pa.DictionaryArray:
    return pa.nulls(len(addresses), pa.string()).dictionary_encode()


@dataclass(frozen=True)
class Recording:
    capture: Capture
    sink: Sink
    # The tracepoints whose hits come with times and fields.
    recorded: Collection[str]
    threads: Threads
    gaps: Gaps
    # As `uname -m` prints it.
    arch: str | None
    # Names kernel addresses, given the time at which each was logged.
    kernel_symbols: Callable[[Array, Int64s], pa.DictionaryArray] = _no_symbols
    cgroups: Cgroups = field(default_factory=Cgroups)
    # The states of threads that ended in this window, for the interpreters after `ThreadStates`.
    ended_states: list[Fields] = field(default_factory=list)

    def functions(self, hits: Hits, name: str) -> pa.DictionaryArray:
        """Name the kernel function that a field points into. A text trace has only the name."""
        if f"{name}_name" in hits.fields:
            return hits.text(f"{name}_name")
        return self.kernel_symbols(hits.integers(name).view(np.uint64), hits.rows["time"])


class Interpreter:
    """Turns the hits of some tracepoints into rows of the tables that know no format."""

    # The tracepoints that it wants, as `system:event`.
    tracepoints: Collection[str] = ()
    # Those whose hits its rows stand for, so that `--all-events` need not draw them again.
    drawn: Collection[str] = ()

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def add(self, window: Mapping[str, Hits]) -> None:
        """Take the next window of time that has any of its tracepoints: their hits, by name."""
        raise NotImplementedError

    def finish(self, last_time: int) -> None:
        """Emit what is still open when the recording ends."""

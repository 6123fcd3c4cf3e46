"""Each thread's name and process over time."""

import numpy as np

from tracekit.columns.arrow import Array, Int64s, null_if_negative
from tracekit.columns.intervals import History
from tracekit.columns.strings import Names
from tracekit.formats.perf.constants import Record
from tracekit.formats.perf.tasks import TaskRecords
from tracekit.model.reading import Sink

IDLE_TID = 0


class Threads:
    """Answers from COMM and FORK records, and lists the threads that other tables mention."""

    def __init__(self, records: TaskRecords) -> None:
        self.names = Names()
        idle = self.names.code("swapper")
        name_of = {IDLE_TID: idle}
        changes = [(IDLE_TID, -1, IDLE_TID, idle)]
        for kind, time, pid, tid, parent, name in records.replay(
            (Record.COMM, Record.FORK), "type", "time", "pid", "tid", "parent_tid", "name"
        ):
            if kind == Record.COMM:
                name_of[tid] = self.names.code(records.texts[name])
            else:
                name_of[tid] = name_of.get(parent, -1)
            changes.append((tid, time, pid, name_of[tid]))
        tids, times, pids, names = np.array(changes, np.int64).T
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

    def finish(self, sink: Sink) -> None:
        if self._mentioned:
            rows = [(tid, *last) for tid, last in sorted(self._mentioned.items())]
            tids, _, pids, names = np.array(rows, np.int64).T
            sink.emit(
                "_threads",
                {
                    "pid": null_if_negative(pids),
                    "tid": null_if_negative(tids),
                    "comm": self.names.column(names),
                },
            )

"""Gaps in a recording: records that the kernel lost, and pauses in sampling."""

import numpy as np

from tracekit.columns.arrow import Array, Int64s, null_if_negative
from tracekit.columns.intervals import History
from tracekit.columns.rows import Fields, join, take
from tracekit.formats.linux.recording import MAX_CPUS, Gaps
from tracekit.formats.perf import constants, layouts, problems
from tracekit.formats.perf.constants import Record
from tracekit.formats.perf.events import EventSet
from tracekit.formats.perf.ordering import BlockIndex, Window
from tracekit.model.reading import Sink

_LOSS_RECORDS = (Record.LOST, Record.LOST_SAMPLES, Record.THROTTLE, Record.UNTHROTTLE)
# A damaged count is held to this, so that sums cannot overflow.
_LARGEST_COUNT = 1 << 40


class LossRecords:
    """Collects the records about losses during the first pass."""

    def __init__(self) -> None:
        self._parts: list[Fields] = []
        self.missing_pieces: list[tuple[int, int]] = []

    def add(self, records: Window, events: EventSet) -> None:
        records = records.take(records.chunk.is_a(*_LOSS_RECORDS))
        chunk = records.chunk
        if not len(chunk):
            return
        lost, dropped = chunk.read(layouts.LOST), chunk.read(layouts.LOST_SAMPLES)
        counts = np.where(chunk.is_a(Record.LOST), lost["count"], dropped["count"])
        cpus = events.common("cpu", chunk)
        rows = {
            "type": chunk.types,
            "time": records.times,
            "number": records.numbers,
            "cpu": np.where((cpus >= 0) & (cpus < MAX_CPUS), cpus, -1),
            "count": np.clip(counts, 0, _LARGEST_COUNT),
            "stream": chunk.read(layouts.THROTTLE)["stream_id"],
        }
        self._parts.append(take(rows, lost["misc"] & constants.MISC_LOST_TO_FILTER == 0))

    def emit(self, index: BlockIndex, events: EventSet, sink: Sink) -> Gaps:
        """Fill `losses`, and return the gaps that may hide any kind of record."""
        last, first = np.array(self.missing_pieces, np.int64).reshape(-1, 2).T
        gaps = [(last + 1, first, np.full(len(last), -1))]
        if self._parts:
            gaps.insert(0, self._emit_records(index, events, sink))
        return Gaps(*map(np.concatenate, zip(*gaps, strict=True)))

    def _emit_records(
        self, index: BlockIndex, events: EventSet, sink: Sink
    ) -> tuple[Array, Array, Array]:
        rows = join(self._parts)
        lost = take(rows, rows["type"] == Record.LOST)
        starts = _last_times_before(lost, index, events) if len(lost["time"]) else lost["time"]
        sink.report(problems.LOST_RECORDS, lost["count"].sum())
        dropped = take(rows, rows["type"] == Record.LOST_SAMPLES)
        # perf ends a file with untimed totals, which repeat what LOST records have said.
        is_total = dropped["time"] <= 0
        unexplained = max(0, dropped["count"][is_total].sum() - lost["count"].sum())
        dropped = take(dropped, ~is_total)
        sink.report(problems.LOST_SAMPLES, dropped["count"].sum() + unexplained)
        pauses, resumed = _pauses(rows)
        sink.report(problems.THROTTLED, len(resumed))
        if events.timed:
            _emit(sink, "lost records", lost, starts, lost["time"])
            _emit(sink, "lost samples", dropped, dropped["time"], dropped["time"])
            _emit(sink, "throttled", pauses, pauses["time"], resumed)
        return starts, lost["time"], lost["cpu"]


def _last_times_before(lost: Fields, index: BlockIndex, events: EventSet) -> Int64s:
    """A LOST record ends its gap. The start is the record before it in the same CPU's buffer."""
    starts = lost["time"]
    for window in index.in_file_order(events):
        history = History(events.common("cpu", window.chunk), window.numbers, window.times)
        found = history.at(lost["cpu"], lost["number"] - 1)
        starts = np.where(found > 0, np.minimum(found, lost["time"]), starts)
    return starts


def _pauses(rows: Fields) -> tuple[Fields, Int64s]:
    """Return the THROTTLE records, and when each counter was next let go, or -1."""
    rows = take(rows, np.isin(rows["type"], (Record.THROTTLE, Record.UNTHROTTLE)))
    rows = take(rows, np.lexsort((rows["time"], rows["stream"])))
    is_pause = rows["type"] == Record.THROTTLE
    resumed = np.full(len(is_pause), -1)
    paired = ~is_pause[1:] & (rows["stream"][1:] == rows["stream"][:-1])
    resumed[:-1][paired] = rows["time"][1:][paired]
    rows["count"] = np.full(len(is_pause), -1)
    return take(rows, is_pause), resumed[is_pause]


def _emit(sink: Sink, cause: str, rows: Fields, starts: Int64s, ends: Int64s) -> None:
    if len(starts):
        times = {"raw_ts": starts, "_raw_end": ends, "cpu": rows["cpu"], "count": rows["count"]}
        columns = {name: null_if_negative(values) for name, values in times.items()}
        sink.emit("losses", columns | {"_cause": cause})

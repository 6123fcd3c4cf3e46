"""The members of Chrome's trace events, as columns of `Events`."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Array, Int64s, Mask, is_in, is_valid, nullable, to_numpy
from tracekit.columns.groups import hashed
from tracekit.columns.rows import NONE
from tracekit.columns.strings import byte_ranges, joined, map_to_ids
from tracekit.formats.binary.interning import Interner
from tracekit.formats.binary.json_objects import Objects, as_plain_text
from tracekit.formats.track_events import problems
from tracekit.formats.track_events.collector import Collector
from tracekit.formats.track_events.events import Events, FlowPoints, Id, Role, Track

_INTEGER = re.compile(r"-?[0-9]{1,20}")
_NUMBER = r"^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?$"


class Decoder:
    """Hands events to a collector. `latest_ts` is the highest time so far."""

    def __init__(self, collector: Collector) -> None:
        self._collector, self._tracks = collector, collector.tracks
        self._ids = Interner()
        self.latest_ts = 0

    def add(self, events: Objects) -> None:
        phase = map_to_ids(_phase_byte, events.text("ph")).astype(np.uint8)
        (ts, has_ts), (dur, has_dur) = events.thousandths("ts"), events.thousandths("dur")
        is_metadata, is_counter = phase == ord("M"), phase == ord("C")
        usable = has_ts & (phase != 0) & ~is_metadata
        # Producers that end each event with a comma close their array with `{}`.
        is_empty = np.bincount(events.owners, minlength=len(events)) == 0
        self._collector.flaws.report(
            problems.MALFORMED, int((~usable & ~is_metadata & ~is_empty).sum())
        )
        self.latest_ts = max(self.latest_ts, int(ts[usable].max(initial=0)))

        names, arguments = events.text("name"), events["args"]
        threads = map_to_ids(self._thread, events.text("pid"), events.text("tid"))
        if is_metadata.any():
            rows = np.flatnonzero(is_metadata)
            self._add_names(threads[rows], names.take(rows), Objects.of(arguments.take(rows)))
        if (usable & is_counter).any():
            self._add_counters(events, np.flatnonzero(usable & is_counter), ts, threads)
        found = Events(
            phase,
            ts,
            np.where(has_dur, dur, NONE),
            threads,
            threads.astype(np.int64),
            self._async_ids(events),
            is_in(events.text("s"), "p", "g"),
            is_in(events.text("bp"), "e"),
            names,
            events.text("cat"),
            pc.if_else(pc.starts_with(arguments, "{"), arguments, None),
        )
        self._collector.add(found, usable & ~is_counter, self._bound_flows(events))

    def _thread(self, pid: str | None, tid: str | None) -> int:
        """An event without a thread is on its process's main one."""
        return self._tracks.number(Track(_id(pid or "0"), _id(tid or pid or "0")))

    def _add_names(self, threads: Array, kinds: pa.Array, arguments: Objects) -> None:
        names = arguments.text("name").to_pylist()
        for thread, kind, name in zip(threads.tolist(), kinds.to_pylist(), names, strict=True):
            pid, tid, _ = self._tracks.all[thread]
            if name and kind == "process_name":
                self._tracks.process_names[pid] = name
            elif name and kind == "thread_name":
                self._tracks.thread_names[pid, tid] = name

    def _add_counters(self, events: Objects, rows: Int64s, ts: Int64s, threads: Array) -> None:
        """Each argument of a counter event is a series of its own, in the event's process."""
        series = Objects.of(events["args"].take(rows))
        values = pc.utf8_trim(series.values, '"')
        numeric: Mask = to_numpy(pc.match_substring_regex(values, _NUMBER))
        self._collector.flaws.report(problems.MALFORMED, int((~numeric).sum()))
        rows = rows[series.owners[numeric]]

        def track(thread: int, name: str | None, id_: str | None, key: str | None) -> int:
            title = " ".join(filter(None, (name, id_ and f"({id_})", key))) or "counter"
            return self._tracks.number(Track(self._tracks.all[thread].pid, None, title))

        names, ids = (events.text(key).take(rows) for key in ("name", "id"))
        keys = as_plain_text(series.keys).filter(numeric)
        tracks = map_to_ids(track, nullable(threads[rows]), names, ids, keys)
        self._collector.add_counters(
            ts[rows], tracks, to_numpy(values.filter(numeric).cast(pa.float64()))
        )

    def _async_ids(self, events: Objects) -> Int64s:
        """An id holds throughout the trace, unless it is given as `id2.local`."""
        ids = events["id"]
        if (scoped := events["id2"]).null_count < len(events):
            scopes = Objects.of(scoped)
            local = joined(scopes["local"], " in ", events["pid"].fill_null(""))
            ids = pc.coalesce(local, scopes["global"], ids)
        parts = (self._codes(column) for column in (ids, events["cat"], events["scope"]))
        return hashed(*parts).view(np.int64)

    def _bound_flows(self, events: Objects) -> FlowPoints:
        """Find the flows that slices carry themselves, in `bind_id`."""
        ids = events["bind_id"]
        takes, gives = (is_in(events.text(key), "true") for key in ("flow_in", "flow_out"))
        roles = np.select([takes & gives, gives], [Role.STEP, Role.START], Role.FINISH)
        points = FlowPoints(np.arange(len(ids)), self._codes(ids).astype(np.int64), roles)
        return points[is_valid(ids) & (takes | gives)]

    def _codes(self, column: pa.Array) -> Array:
        data, bounds = byte_ranges(column)
        return self._ids.intern(data, bounds[:-1], np.diff(bounds))


def _phase_byte(phase: str | None) -> int:
    return ord(phase) if phase and len(phase) == 1 and phase.isascii() else 0


def _id(text: str) -> Id:
    return int(text) if _INTEGER.fullmatch(text) else text

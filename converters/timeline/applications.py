"""Applications' own traces: slices, counters and arrows, under their processes and threads."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, as_text, filtered, nullable, to_numpy
from tracekit.columns.rows import spread
from tracekit.columns.strings import map_to_ids
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.network import finite_counters
from tracekit.converters.timeline.shapes import ENDLESS, Counters, Shape, Slices
from tracekit.converters.timeline.tracks import Section, Task
from tracekit.model.diagnostics import Problem

BACKWARD_FLOWS = Problem(
    "backward_flows_not_drawn",
    "info",
    "{count} flows lead to a slice that starts no later than their origin, and are not drawn",
)

_COLUMNS = ("ts", "dur", "category", "name", "arguments", "_track", "_stack", "_slice")
_IN_ORDER = "from drawn order by ts, dur desc nulls first, _slice"
# Between the ids of hops' arrows and those of spans'.
_FIRST_ARROW = 1 << 51


def draw(canvas: Canvas) -> Iterator[Shape]:
    tables, tracks, first_arrow = canvas.tables, ProcessTracks(canvas), _FIRST_ARROW
    for source in canvas.applications:
        flows = tables.table("_flows", ["origin", "target", "is_forward"], source)
        forward = flows.filter(flows["is_forward"])
        canvas.report(BACKWARD_FLOWS, len(flows) - len(forward))
        ends = [_Arrows(to_numpy(forward[name]), first_arrow) for name in ("origin", "target")]
        first_arrow += len(forward)

        schema = pa.schema([tables.schema("slices").field(name) for name in _COLUMNS])
        drawn = pa.RecordBatchReader.from_batches(
            schema, canvas.batches("slices", _COLUMNS[1:], source)
        )
        for batch in tables.sql_batches(_IN_ORDER, drawn=drawn):
            for track, rows in tracks.by_machine(source, batch, is_counter=False):
                yield _slices(track, rows, *ends)
        for batch in canvas.batches("counters", ["_track", "value"], source):
            for track, rows in tracks.by_machine(source, finite_counters(canvas, batch), True):
                yield Counters(track, to_numpy(rows["ts"]), to_numpy(rows["value"]))


class _Arrows:
    """The arrows that leave slices, or those that reach them."""

    def __init__(self, slices: Int64s, first_id: int) -> None:
        order = np.argsort(slices, kind="stable")
        self._slices, self._ids = slices[order], first_id + order

    def of(self, slices: Int64s) -> pa.ListArray | None:
        starts = np.searchsorted(self._slices, slices)
        counts = np.searchsorted(self._slices, slices, "right") - starts
        if not counts.any():
            return None
        bounds = np.append(0, np.cumsum(counts)).astype(np.int32)
        return pa.ListArray.from_arrays(bounds, self._ids[spread(starts, counts)])


def _slices(track: Array, rows: pa.RecordBatch, leaving: _Arrows, reaching: _Arrows) -> Slices:
    dur, ids = to_numpy(rows["dur"], ENDLESS), to_numpy(rows["_slice"])
    return Slices(
        as_text(rows["category"]),
        track,
        to_numpy(rows["ts"]),
        np.where(dur == 0, -1, dur),
        as_text(rows["name"]),
        arrow_out=leaving.of(ids),
        arrow_in=reaching.of(ids),
        stack=to_numpy(rows["_stack"]),
        json_arguments=rows["arguments"],
    )


class ProcessTracks:
    """A group for each process, under its machine, with a row for each of its tracks."""

    def __init__(self, canvas: Canvas) -> None:
        self._canvas = canvas
        self._rows = {(row["source"], row["track"]): row for row in canvas.tables.rows("_tracks")}
        # The processes in which each machine's thread ids occur, and the kernel's name for each.
        self._pids: dict[tuple[str, int], set[int]] = defaultdict(set)
        self._comms: dict[tuple[str, int], str] = {}
        self._threads = {(row["machine"], row["tid"]): row for row in self._rows.values()}
        for row in (*canvas.tables.rows("_threads"), *self._rows.values()) if self._rows else ():
            if row["pid"] is not None and row["pid"] > 0:
                self._pids[row["machine"], row["tid"]].add(row["pid"])
            if row.get("comm"):
                self._comms[row["machine"], row["tid"]] = row["comm"]

    def group_of_thread(self, machine: str, tid: int | None) -> int | None:
        """Return the group of a kernel's thread, if an application's trace has that thread."""
        row = self._threads.get((machine, tid))
        return self._group(row) if row and self._is_kernels(row) else None

    def _is_kernels(self, row: dict[str, Any]) -> bool:
        """A program that numbers its own threads may use an id that is another's to the kernel."""
        return (row["tid"] or 0) > 0 and self._pids[row["machine"], row["tid"]] == {row["pid"]}

    def by_machine(
        self, source: str, rows: pa.RecordBatch, is_counter: bool
    ) -> Iterator[tuple[Array, pa.RecordBatch]]:
        """Yield rows with their tracks. Those of the kernel's processes go apart from the rest."""
        tracks = self._canvas.tracks
        ids = map_to_ids(lambda n: self._track(self._rows[source, n], is_counter), rows["_track"])
        is_known = map_to_ids(lambda id_: tracks[id_].machine is not None, nullable(ids)) != 0
        for chosen in (is_known, ~is_known):
            if chosen.any():
                yield ids[chosen], filtered(rows, chosen)

    def _track(self, row: dict[str, Any], is_counter: bool) -> int:
        tracks, machine, tid = self._canvas.tracks, row["machine"], row["tid"]
        group = self._group(row)
        is_known = self._is_kernels(row)
        thread = row["thread"] or (is_known and self._comms.get((machine, tid))) or None
        owner = thread if tid is None else f"{thread or 'thread'} [{tid}]"
        title = " ".join(filter(None, (owner, row["name"])))
        if row["name"] or is_counter:
            section = Section.COUNTERS if is_counter else Section.EVENTS
            return tracks.get(group, title, section, is_counter=is_counter)
        track = tracks.get(group, title, Section.THREADS, tid or 0)
        if is_known:
            tracks.identify(track, machine, Task(row["pid"], tid, thread))
        return track

    def _group(self, row: dict[str, Any]) -> int:
        canvas, machine, pid = self._canvas, row["machine"], row["pid"]
        above = canvas.machine_group(machine)
        if pid is None or pid <= 0:
            title = row["process"] or (row["source"] if pid is None else f"process {pid}")
            return canvas.tracks.get(above, title, Section.THREADS)
        name = row["process"] or self._comms.get((machine, pid))
        group = canvas.tracks.get(above, f"{name or 'process'} [{pid}]", Section.THREADS, pid)
        canvas.tracks.identify(group, machine, Task(pid, None, name or row["source"]))
        return group

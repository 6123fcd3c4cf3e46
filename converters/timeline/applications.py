"""Applications' own traces: slices, counters and arrows, under their processes and threads."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import TEXT, Array, Mask, as_text, filtered, nullable, to_numpy
from tracekit.columns.groups import hashed
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import Names, map_to_ids
from tracekit.converters.timeline.arrows import OF_APPLICATIONS, Arrows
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

_COLUMNS = ("dur", "category", "name", "arguments", "_track", "_stack", "_slice")
# All traces are sorted together, as two may hold the same thread.
_IN_ORDER = "from drawn order by ts, dur desc nulls first, id"
_DRAWN = pa.schema(
    [
        *((name, pa.int64()) for name in ("ts", "dur", "stack", "id")),
        ("track", pa.int32()),
        *((name, TEXT) for name in ("category", "name")),
        ("arguments", pa.string()),
    ]
)
# Perfetto loses all of a slice's arguments if a string ends in the short escape of a backslash.
_FINAL_BACKSLASH = r'([^\\](?:\\\\)*)\\\\"'
# A slice's id is its `_slice`, with the number of its trace above these bits.
_SLICE_BITS = 40


def draw(canvas: Canvas) -> Iterator[Shape]:
    if not canvas.applications:
        return
    tracks, (leaving, reaching) = ProcessTracks(canvas), _arrows(canvas)
    drawn = SpooledRows(_DRAWN, _drawn_slices(canvas, tracks))
    for batch in canvas.tables.sql_batches(_IN_ORDER, drawn=drawn):
        for chosen in _by_machine(canvas, to_numpy(batch["track"])):
            yield _slices(filtered(batch, chosen), leaving, reaching)
    for source in canvas.applications:
        for batch in canvas.batches("counters", ["_track", "value"], source):
            rows = finite_counters(canvas, batch)
            ids = tracks.of(source, rows, is_counter=True)
            for chosen in _by_machine(canvas, ids):
                yield Counters(ids[chosen], *(to_numpy(rows[n])[chosen] for n in ("ts", "value")))


def _drawn_slices(canvas: Canvas, tracks: "ProcessTracks") -> Iterator[pa.RecordBatch]:
    for number, source in enumerate(canvas.applications):
        for rows in canvas.batches("slices", _COLUMNS, source):
            stacks = hashed(to_numpy(rows["_stack"]), np.full(len(rows), number)).view(np.int64)
            columns = {name: rows[name] for name in rows.schema.names} | {
                "stack": nullable(stacks),
                "id": nullable(to_numpy(rows["_slice"]) + (number << _SLICE_BITS)),
                "track": nullable(tracks.of(source, rows, is_counter=False)),
            }
            yield pa.record_batch([columns[name] for name in _DRAWN.names], schema=_DRAWN)


def _by_machine(canvas: Canvas, tracks: Array) -> Iterator[Mask]:
    """Divide rows by the `machine` of their tracks, as one shape cannot span two."""
    names = Names()
    machines = map_to_ids(lambda track: names.code(canvas.tracks[track].machine), nullable(tracks))
    return (machines == machine for machine in np.unique(machines))


def _arrows(canvas: Canvas) -> tuple[Arrows, Arrows]:
    parts = []
    for number, source in enumerate(canvas.applications):
        flows = canvas.tables.table("_flows", ["origin", "target", "is_forward"], source)
        *ends, is_forward = map(to_numpy, flows.columns)
        canvas.report(BACKWARD_FLOWS, int((~is_forward).sum()))
        parts.append(np.array(ends)[:, is_forward] + (number << _SLICE_BITS))
    origins, targets = np.hstack(parts)
    ids = OF_APPLICATIONS + np.arange(len(origins))
    return Arrows(origins, ids), Arrows(targets, ids)


def _slices(rows: pa.RecordBatch, leaving: Arrows, reaching: Arrows) -> Slices:
    dur, ids = to_numpy(rows["dur"], ENDLESS), to_numpy(rows["id"])
    return Slices(
        as_text(rows["category"]),
        to_numpy(rows["track"]),
        to_numpy(rows["ts"]),
        np.where(dur == 0, -1, dur),
        as_text(rows["name"]),
        arrow_out=leaving.of(ids),
        arrow_in=reaching.of(ids),
        stack=to_numpy(rows["stack"]),
        json_arguments=pc.replace_substring_regex(
            rows["arguments"], _FINAL_BACKSLASH, r'\1\\u005c"'
        ),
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

    def of(self, source: str, rows: pa.RecordBatch, is_counter: bool) -> Array:
        return map_to_ids(lambda n: self._track(self._rows[source, n], is_counter), rows["_track"])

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

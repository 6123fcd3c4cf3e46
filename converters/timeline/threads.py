"""Each machine's threads and their states. How to show them is up to the format."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Mask, contiguous, filtered, is_in, is_valid, narrowed, to_numpy
from tracekit.columns.intervals import MILLISECOND, Timeline
from tracekit.columns.strings import map_to_ids, map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Colour, Shape, Slices, Threads, ThreadStates
from tracekit.converters.timeline.tracks import Section

_COLUMNS = (
    *("dur", "pid", "tid", "comm", "cpu", "state"),
    *("waker_tid", "_waker_cpu", "_end_state", "_priority"),
)
# Less may be the error between the guest's clock and the host's.
_SHORTEST_STEAL_NS = MILLISECOND // 2
_STOPPED = {"runnable": "waits for a CPU", "offline": "is offline"}


def draw(canvas: Canvas) -> Iterator[Shape]:
    # A viewer that only numbers machines, as they appear, then tends to show their domain ids.
    def place(machine: str) -> tuple[str, int]:
        return canvas.domain_of(machine) or (machine if canvas.runs_kvm(machine) else "~", 0)

    for source, machine in sorted(canvas.machine_of.items(), key=lambda item: place(item[1])):
        for rows in canvas.tables.batches("_threads", ["pid", "tid", "comm", "cgroup"], source):
            yield Threads(machine, rows)
    for source, rows in canvas.by_source("thread_states", _COLUMNS):
        states = ThreadStates(canvas.machine_of[source], rows)
        yield states
        if rows["cpu"].null_count:
            yield from runs(canvas, states, ~is_valid(rows["cpu"]))


def stolen_track_name(machine: str, cpu: int) -> str:
    return f"{machine} CPU {cpu} stolen"


def draw_stolen(canvas: Canvas) -> Iterator[Shape]:
    """A guest's kernel takes a thread to be running even while its vCPU is not. Show when."""
    groups = {row["source"]: row["_group"] for row in canvas.tables.rows("clocks")}
    for source, machine in canvas.machine_of.items():
        place = canvas.domain_of(machine)
        if not place or not canvas.tables.has_rows("thread_states", source):
            continue
        hosts = [
            other
            for other in canvas.topology.hypervisor_of_source
            if canvas.machine_of[other] == place[0] and groups.get(other) == groups.get(source)
        ]
        stops = _stops(canvas, hosts, place[1])
        starts = to_numpy(stops["ts"])
        timeline = Timeline(to_numpy(stops["vcpu"]), starts, starts + to_numpy(stops["dur"]))
        columns = ["dur", "cpu", "tid", "comm", "state"]
        for batch in canvas.batches("thread_states", columns, source) if len(stops) else ():
            rows = filtered(batch, is_in(batch["state"], "running") & is_valid(batch["cpu"]))
            ts = to_numpy(rows["ts"])
            pieces = timeline.cut(to_numpy(rows["cpu"]), ts, ts + to_numpy(rows["dur"], 0))
            stolen = (pieces.row >= 0) & (pieces.end - pieces.start >= _SHORTEST_STEAL_NS)
            if len(rows := rows.take(pieces.whole[stolen])):
                states = contiguous(stops["state"]).take(pieces.row[stolen])
                yield Slices(
                    "stolen",
                    map_to_ids(partial(_stolen_track, canvas, machine), rows["cpu"]),
                    pieces.start[stolen],
                    (pieces.end - pieces.start)[stolen],
                    map_to_text(_stolen_name, rows["comm"], states),
                    {"tid": rows["tid"]},
                    colour=np.full(len(rows), Colour.AMBER),
                )


def _stops(canvas: Canvas, sources: Sequence[str], domain: int) -> pa.Table:
    """Read the long times in which a domain's vCPUs were kept from running."""
    columns = ["ts", "dur", "domain", "vcpu", "state"]
    batches = [
        filtered(batch, is_kept & (to_numpy(batch["dur"]) >= _SHORTEST_STEAL_NS))
        for source in sources
        for batch in canvas.tables.batches("vcpu_states", columns, source)
        for is_kept in [(to_numpy(batch["domain"]) == domain) & is_in(batch["state"], *_STOPPED)]
    ]
    return pa.Table.from_batches(batches, narrowed(canvas.tables.schema("vcpu_states"), columns))


def _stolen_track(canvas: Canvas, machine: str, cpu: int) -> int:
    name = stolen_track_name(machine, cpu)
    return canvas.tracks.get(canvas.machine_group(machine), name, Section.CPUS, cpu)


def _stolen_name(comm: str | None, state: str) -> str:
    return f"{comm or 'a thread'} only seems to run: its vCPU {_STOPPED[state]}"


def runs(canvas: Canvas, states: ThreadStates, wanted: Mask) -> Iterator[Slices]:
    """Draw the running rows among `wanted` as plain slices, on a track for each CPU."""

    def track(cpu: int | None) -> int:
        name = "Unknown CPU scheduling" if cpu is None else f"CPU {cpu} scheduling"
        return canvas.tracks.get(canvas.machine_group(states.machine), name, Section.CPUS, cpu or 0)

    chosen = wanted & is_in(states.rows["state"], "running")
    if chosen.any():
        rows = filtered(states.rows, chosen)
        yield Slices(
            "thread_run",
            map_to_ids(track, rows["cpu"]),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            map_to_text(lambda comm: comm or "unknown", rows["comm"]),
            {"pid": rows["pid"], "tid": rows["tid"], "end_state": rows["_end_state"]},
        )

"""Reading ftrace text. A first pass parses its lines, and keeps them for the second."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Array, Int64s, is_in, nullable, to_numpy
from tracekit.columns.groups import distinct_values, rows_by_group
from tracekit.columns.parallel import ordered_map
from tracekit.columns.rows import NEVER, take
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import Names
from tracekit.errors import InputError
from tracekit.formats.binary.text import decode_text, line_batches
from tracekit.formats.ftrace import lines, problems
from tracekit.formats.ftrace.clock import counter_clock
from tracekit.formats.ftrace.session import KERNEL_STACK, Instances, Session, emit_losses
from tracekit.formats.linux.event_formats import Tracepoint
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.printed import FORMS, printed_hits
from tracekit.formats.linux.recording import Recording, Threads
from tracekit.model.clocks import StatedClock
from tracekit.model.reading import HEAD_BYTES, Capture, Sink

# The text leaves out each event's system. These are the systems that a name gives away.
_FULL_NAMES = {name.partition(":")[2]: name for name in (*FORMS, KERNEL_STACK)}
_SYSTEMS = {
    "sched": "sched_",
    "irq": "tasklet_",
    "net": "net_dev_|netif_|napi_gro_",
    "syscalls": "sys_(enter|exit)_",
    "ftrace": "(bprint|bputs|user_stack)$",
    "power": "cpu_(idle|frequency)",
    "timer": "hrtimer_|timer_",
    "kvm": "kvm_(?!mmu_)",
    **{system: f"{system}_" for system in ("block", "tcp", "qdisc", "task", "workqueue", "ext4")},
}
_CONTEXT = ("time", "cpu", "pid", "tid", "flags", "instance")
_UNKNOWN_TASK = "<...>"


def read(capture: Capture, sink: Sink) -> None:
    with capture.path.open("rb") as file:
        is_graph = "# tracer: function_graph" in decode_text(file.read(HEAD_BYTES))
    first_pass = _FirstPass(sink)
    parsed: SpooledRows | None = None
    chunks = lines.chunks(line_batches(capture.path, capture.source, sink.advance))
    for count, parts in ordered_map(lambda c: (len(c), lines.parse(c, is_graph)), chunks):
        if len(events := first_pass.add(count, *parts)):
            parsed = parsed or SpooledRows(events.schema)
            parsed.extend([events])
    if parsed is None:
        advice = "enable events before reading `trace`, or give trace-cmd's trace.dat"
        if is_graph:
            advice = "set the options funcgraph-abstime and funcgraph-proc, and save it again"
        raise InputError(capture.source, "no line holds an event with its time and task", advice)
    session = Session(first_pass.recording(capture), first_pass.instances, capture.kept_events)
    for events in parsed:
        session.add(session.prepared(_hits(events, sink)))
    session.finish()
    in_ticks = first_pass.in_ticks
    sink.state_clock(
        counter_clock("a counter", capture.tsc_hz, sink) if in_ticks else StatedClock("unknown")
    )
    sink.describe(session.tracepoints.hit_count)


class _FirstPass:
    """Collects what must be known before the first hit is interpreted."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._instance_names, self._names = Names(), set[str]()
        self.instances = Instances(self._instance_names.all, Counter())
        self.in_ticks = False
        self._line = 1
        self._first_time, self._last_time = NEVER, -1
        self._threads: dict[int, tuple[int, str | None]] = {}
        # The time of each CPU's latest event.
        self._latest: dict[int, int] = {}
        # Start, end, CPU and count. A start of -1 is the trace's, and an end of -1 is to come.
        self._losses: list[list[int]] = []

    def add(
        self, count: int, events: pa.RecordBatch, losses: list[tuple[int, int, int]], bad: Int64s
    ) -> pa.RecordBatch:
        """Take `count` lines as `lines.parse` gives them. Return the events, with full names."""
        if len(bad):
            self._sink.report(problems.BAD_LINES, len(bad), line=self._line + bad[0])
        times, numbers = to_numpy(events["time"]), to_numpy(events["line"])
        back = np.flatnonzero(np.diff(times, prepend=self._last_time) < 0)
        if len(back):
            self._sink.report(
                problems.TIME_STEPS_BACK, len(back), line=self._line + numbers[back[0]]
            )
        self._add_losses(losses, numbers, times, to_numpy(events["cpu"]))
        self._line += count
        if not len(events):
            return events
        self._first_time, self._last_time = int(times.min(initial=self._first_time)), int(times[-1])
        self.in_ticks |= events["is_ticks"].true_count > 0
        for tid, pid, task in distinct_values(events, ["tid", "pid", "task"])[1]:
            old_pid, old_task = self._threads.get(tid, (-1, None))
            self._threads[tid] = max(pid, old_pid), old_task if task == _UNKNOWN_TASK else task
        return self._named(_with_leaf_exits(events))

    def recording(self, capture: Capture) -> Recording:
        first, last = self._first_time, self._last_time
        starts, ends, cpus, counts = np.array(self._losses, np.int64).reshape(-1, 4).T
        starts = np.where(starts < 0, first, starts)
        losses = {"start": starts, "end": np.maximum(starts, np.where(ends < 0, last, ends))}
        losses |= {"cpu": cpus, "count": counts, "damaged": np.zeros(len(cpus), np.bool_)}
        threads = Threads((tid, -1, *known) for tid, known in self._threads.items() if tid)
        recorded = {name for name, _ in self.instances.counts if name in FORMS}
        gaps = emit_losses(losses, self._sink)
        return Recording(capture, self._sink, recorded, threads, gaps, None)

    def _add_losses(
        self, losses: list[tuple[int, int, int]], numbers: Int64s, times: Int64s, cpus: Array
    ) -> None:
        """A gap reaches from its CPU's last event before the notice to the first one after it."""
        pending = [(-1, loss) for loss in self._losses if loss[1] < 0]
        pending += [(line, [-1, -1, cpu, count]) for line, cpu, count in losses]
        by_cpu = {cpu: np.flatnonzero(cpus == cpu) for cpu in {loss[2] for _, loss in pending}}
        for line, loss in pending:
            rows = by_cpu[loss[2]]
            after = np.searchsorted(rows, np.searchsorted(numbers, line))
            if line >= 0:
                loss[0] = int(times[rows[after - 1]]) if after else self._latest.get(loss[2], -1)
                self._losses.append(loss)
            if after < len(rows):
                loss[1] = int(times[rows[after]])
        seen, from_end = np.unique(cpus[::-1], return_index=True)
        self._latest.update(zip(seen.tolist(), times[::-1][from_end].tolist(), strict=True))

    def _named(self, events: pa.RecordBatch) -> pa.RecordBatch:
        groups, values = distinct_values(events, ["event", "instance"])
        names, instances = [], self._instance_names.codes(instance for _, instance in values)
        for (event, _), instance, count in zip(values, instances, np.bincount(groups), strict=True):
            name = _full_name(event)
            if is_taken := name in self._names or len(self._names) < problems.MAX_EVENT_NAMES:
                self._names.add(name)
                self.instances.counts[name, int(instance)] += int(count)
            self._sink.report(problems.TOO_MANY_NAMES, 0 if is_taken else count)
            names.append(name if is_taken else None)
        full = pa.array(names, pa.string()).take(nullable(groups))
        events = events.drop_columns(["instance", "task"]).append_column("name", full)
        return events.append_column("instance", nullable(instances[groups])).filter(full.is_valid())


def _full_name(event: str) -> str:
    if event == "tracing_mark_write":
        return "ftrace:print"
    systems = (f"{system}:{event}" for system, start in _SYSTEMS.items() if re.match(start, event))
    return _FULL_NAMES.get(event) or next(systems, event)


def _with_leaf_exits(events: pa.RecordBatch) -> pa.RecordBatch:
    """function_graph prints a call that makes no other as one line, with its duration.

    That duration is on a clock of its own, so the exit is kept from passing the CPU's next event.
    """
    is_entry = is_in(events["event"], "funcgraph_entry")
    if not is_entry.any():
        return events
    printed = pc.extract_regex(events["text"], r"^[^|\d]*(?P<us>\d{1,9}(?:\.\d+)?) us +\|[^{]*;")
    us = to_numpy(pc.struct_field(printed, "us").cast(pa.float64()))
    leaves = np.flatnonzero(is_entry & (us >= 0))
    times, cpus = to_numpy(events["time"]), to_numpy(events["cpu"])
    order, following = np.argsort(cpus, kind="stable"), np.full(len(events), NEVER)
    same = cpus[order[1:]] == cpus[order[:-1]]
    following[order[:-1][same]] = times[order[1:][same]]
    ends = np.minimum(
        times[leaves] + np.rint(us[leaves] * 1000).astype(np.int64), following[leaves]
    )
    exits = events.take(nullable(leaves))
    for name, column in (
        ("time", nullable(ends)),
        ("event", pa.repeat("funcgraph_exit", len(ends))),
    ):
        exits = exits.set_column(exits.schema.get_field_index(name), name, column)
    return pa.concat_batches([events, exits])


def _hits(events: pa.RecordBatch, sink: Sink) -> list[Hits]:
    events = events.take(nullable(np.lexsort([to_numpy(events[n]) for n in ("line", "time")])))
    context = {name: to_numpy(events[name]) for name in _CONTEXT}
    context |= {"rank": np.arange(len(events)), "cgroup": np.full(len(events), -1, np.int32)}
    window = []
    for (name,), rows in rows_by_group(events, ["name"]):
        own, chosen = take(context, rows), nullable(rows)
        if name == KERNEL_STACK:
            window.append(
                Hits(Tracepoint(name), own, {"caller_name": events["frames"].take(chosen)})
            )
            continue
        texts = events["text"].take(chosen)
        if name == "ftrace:print":
            # tracefs prints the function in place of the event's name.
            marked = pc.binary_join_element_wise(events["event"].take(chosen), texts, ": ")
            texts = pc.replace_substring_regex(marked, "^print: ", "")
        window.append(printed_hits(name, own, texts, sink))
    return window

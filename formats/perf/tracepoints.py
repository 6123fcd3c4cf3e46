"""A file's tracepoint samples and switch records, as the hits that `formats/linux` takes."""

import numpy as np

from tracekit.columns.arrow import nullable
from tracekit.formats.linux.event_formats import Tracepoint
from tracekit.formats.linux.hits import Hits, decode_hits
from tracekit.formats.linux.interpreters.thread_states import SWITCH, SWITCH_RECORDS, State
from tracekit.formats.perf import constants, layouts
from tracekit.formats.perf.constants import EventType, Record
from tracekit.formats.perf.events import Event, EventSet
from tracekit.formats.perf.first_pass import FirstPass
from tracekit.formats.perf.ordering import Window
from tracekit.formats.perf.samples import Samples

_CONTEXT = ("time", "cpu", "pid", "tid", "host_tid", "cgroup", "raw_at", "raw_size")


class HitDecoder:
    """Several events can record the same tracepoint. Any thread may use this."""

    def __init__(self, events: EventSet, first_pass: FirstPass) -> None:
        self._events = events
        codes = [e.config if e.type == EventType.TRACEPOINT else None for e in events.events]
        by_code = {
            c: _tracepoint(e) for c, e in zip(codes, events.events, strict=True) if c is not None
        }
        self._tracepoints = list(by_code.values())
        kinds: dict[int | None, int] = {code: kind for kind, code in enumerate(by_code)}
        self._kinds = np.array([kinds.get(code, -1) for code in codes], np.int32)
        self.recorded = {each.name for each in self._tracepoints if each.fields and events.timed}
        # A recording of chosen threads has `sched_switch` only for when they leave a CPU.
        counts = first_pass.type_counts
        cpu_wide = counts[Record.SWITCH_CPU_WIDE] and SWITCH not in self.recorded
        if events.timed and (counts[Record.SWITCH] or cpu_wide):
            self.recorded.add(SWITCH_RECORDS)

    def hits(self, samples: Samples) -> list[Hits]:
        """Return the hits, with each one's row in `samples` as the column `sample`."""
        kinds, chunk = self._kinds.take(samples.rows["event"]), samples.chunk
        rows = {name: samples.rows[name] for name in _CONTEXT} | {"sample": np.arange(len(kinds))}
        return decode_hits(self._tracepoints, kinds, rows, chunk.data, chunk.big_endian)

    def switches(self, window: Window) -> list[Hits]:
        """Switch records tell only whether a thread was preempted. An exit is its last switch."""
        if SWITCH_RECORDS not in self.recorded:
            return []
        window = window.take(window.chunk.is_a(Record.SWITCH, Record.SWITCH_CPU_WIDE, Record.EXIT))
        chunk = window.chunk
        misc = chunk.read(layouts.RECORD_HEADER)["misc"]
        states = np.select(
            [
                chunk.is_a(Record.EXIT),
                misc & constants.MISC_SWITCH_OUT == 0,
                misc & constants.MISC_SWITCH_PREEMPTED != 0,
            ],
            [State.DEAD, State.RUNNING, State.RUNNABLE],
            State.SLEEPING,
        )
        rows = dict.fromkeys(("rank", "stack", "cgroup"), np.full(len(chunk), -1))
        rows |= {name: self._events.common(name, chunk) for name in ("cpu", "pid", "tid")}
        rows["time"] = window.times
        return [Hits(Tracepoint(SWITCH_RECORDS), rows, {"state": nullable(states)})]


def _tracepoint(event: Event) -> Tracepoint:
    """Without a format, drop the options from a name like `sched:sched_switch/call-graph=fp/`."""
    return event.tracepoint or Tracepoint(event.name.partition("/")[0], event.config % (1 << 63))

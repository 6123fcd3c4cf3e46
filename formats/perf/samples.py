"""Decoding sample records into columns."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.columns.rows import Fields, take
from tracekit.formats.binary.layout import size_of
from tracekit.formats.perf import constants, layouts, problems
from tracekit.formats.perf.counters import CounterLayouts
from tracekit.formats.perf.fields import EventFields, EventSet
from tracekit.formats.perf.framing import Chunk, bounded
from tracekit.formats.perf.ordering import Window


@dataclass(frozen=True)
class Samples:
    """The sound samples of a window, in order. A number that was not recorded is -1.

    `rows` has event, time, sort_time, mode, ip, pid, tid, cpu and period. It also places the parts
    of variable size in `chunk.data`: counters_at and counters, chain_at and chain_length, raw_at
    and raw_size.
    """

    chunk: Chunk
    rows: Fields
    # The numbers of the records that were left out.
    malformed: Int64s

    def __len__(self) -> int:
        return len(self.rows["event"])


def decode_samples(window: Window, events: EventSet, counters: CounterLayouts) -> Samples:
    window = window.take(window.chunk.is_a(constants.Record.SAMPLE))
    chunk = window.chunk
    head = EventFields(events, chunk)
    rows = {name: head[name] for name in ("pid", "tid", "cpu", "period")}
    rows["event"] = head.events
    rows["ip"] = head["ip"].view(np.uint64)
    rows["mode"] = (chunk.read(layouts.RECORD_HEADER)["misc"] & constants.MISC_MODE).astype(np.int8)
    rows["sort_time"] = window.times
    rows["time"] = window.times if events.timed else np.full(len(chunk), -1)
    if not (stated := events.heads.has("period")).all():
        fixed = np.array([event.fixed_period for event in events.events])
        rows["period"] = np.where(stated[head.events], rows["period"], fixed[head.events])

    ends = _locate_parts(chunk, rows, events, counters)
    sound = (ends <= chunk.ends) & (head.events >= 0) & (rows["cpu"] < problems.MAX_CPUS)
    return Samples(chunk, rows if sound.all() else take(rows, sound), window.numbers[~sound])


def _locate_parts(chunk: Chunk, rows: Fields, events: EventSet, counters: CounterLayouts) -> Int64s:
    """Step over the parts of variable size, and return where the last one ends."""
    event = rows["event"]
    at: Int64s = chunk.offsets + (size_of(layouts.RECORD_HEADER) + events.heads.sizes).take(event)
    if events.sampling(constants.SAMPLE_READ).any():
        rows["counters_at"], rows["counters"], at = counters.locate(chunk.data, at, event)
    present = events.sampling(constants.SAMPLE_CALLCHAIN).take(event)
    rows["chain_length"] = bounded(chunk.read(layouts.CALLCHAIN, at)["count"]) * present
    rows["chain_at"] = at + size_of(layouts.CALLCHAIN) * present
    at = rows["chain_at"] + rows["chain_length"] * size_of(layouts.CALLCHAIN_ENTRY)

    present = events.sampling(constants.SAMPLE_RAW).take(event)
    rows["raw_size"] = bounded(chunk.read(layouts.RAW_DATA, at)["size"]) * present
    rows["raw_at"] = at + size_of(layouts.RAW_DATA) * present
    ends: Int64s = rows["raw_at"] + rows["raw_size"]
    return ends

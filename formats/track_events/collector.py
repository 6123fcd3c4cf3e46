"""Turning events into slices, counters and flows. The rules are those of Perfetto's importer."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import (
    Array,
    Int64s,
    Mask,
    filtered,
    is_valid,
    nullable,
    to_numpy,
)
from tracekit.columns.groups import hashed
from tracekit.columns.intervals import FOREVER
from tracekit.columns.rows import NEVER, NO_ROWS, NONE, lookup
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import byte_ranges, joined, map_to_ids
from tracekit.errors import InputError
from tracekit.formats.binary.interning import Interner
from tracekit.formats.track_events import problems
from tracekit.formats.track_events._stacks import pair
from tracekit.formats.track_events.events import Events, FlowPoints, Kind, Role, Track, Tracks
from tracekit.formats.track_events.flows import arrows, attached
from tracekit.model.clocks import StatedClock
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.reading import Sink


def _by_phase(default: int, values: dict[str, int]) -> Array:
    table = np.full(256, default, np.int8)
    for letters, value in values.items():
        table[list(letters.encode())] = value
    return table


# `S`, `T`, `p` and `F` are the old async events, and `R` is a mark.
_KINDS = _by_phase(
    Kind.NOT_READ,
    {"BbS": Kind.BEGIN, "EeF": Kind.END, "XiIRnTp": Kind.WHOLE, "stf": Kind.IN_ENCLOSING},
)
_IS_ASYNC = _by_phase(False, {"benSTpF": True}).view(np.bool_)
_ROLES = _by_phase(NONE, {"s": Role.START, "t": Role.STEP, "f": Role.FINISH})
_UNREAD_PHASES = {"P": "samples", "v": "memory dumps", "V": "memory dumps"}
_UNREAD_PHASES |= dict.fromkeys("NOD", "object events")
# Times are held to 146 years, so that no sum of two overflows.
_LATEST_NS = FOREVER - 1
_KINDS_NAMED = 8

_EVENTS = pa.schema(
    [
        ("kind", pa.int8()),
        *((name, pa.int64()) for name in ("ts", "end", "stack")),
        *((name, pa.int32()) for name in ("track", "name_code")),
        *((name, pa.dictionary(pa.int32(), pa.string())) for name in ("name", "category")),
        ("arguments", pa.string()),
    ]
)
_COUNTERS = pa.schema({"ts": pa.int64(), "track": pa.int32(), "value": pa.float64()})


class Collector:
    """Takes a file's events in any order, and emits them at its end.

    Their text waits in a spool. Only the numbers that pair them are in memory all at once.
    """

    def __init__(self, source: str, sink: Sink) -> None:
        self.tracks = Tracks()
        self.flaws = DiagnosticLog()
        # How much there is of each kind of data that is not read.
        self.not_read: Counter[str] = Counter()
        self.system_data: Counter[str] = Counter()
        self._source, self._sink = source, sink
        self._events, self._counters = SpooledRows(_EVENTS), SpooledRows(_COUNTERS)
        self._flows = [FlowPoints(NO_ROWS, NO_ROWS, NO_ROWS)]
        self._names = Interner()
        self._count = self._counter_count = 0

    def add(self, events: Events, usable: Mask, *flows: FlowPoints) -> None:
        """Add the `usable` events, and those of `flows` that refer to them."""
        phase, kind = events.phase, _KINDS[events.phase]
        for letter, count in enumerate(np.bincount(phase[usable & (kind == Kind.NOT_READ)])):
            name = _UNREAD_PHASES.get(chr(letter), f"events of phase {chr(letter)!r}")
            self.not_read[name] += int(count)
        usable = self._timely(events.ts, usable & (kind != Kind.NOT_READ))
        kind[(phase == ord("f")) & ~events.binds_to_enclosing] = Kind.IN_NEXT
        dur = np.where(phase == ord("X"), events.dur, np.where(kind == Kind.WHOLE, 0, NONE))
        is_async, names = _IS_ASYNC[phase], self._name_codes(events.name)
        columns = {
            "kind": nullable(kind),
            "ts": nullable(events.ts),
            "end": nullable(np.where((dur >= 0) & (dur < _LATEST_NS), events.ts + dur, NEVER)),
            "stack": nullable(np.where(is_async, events.id, events.stack)),
            "track": nullable(self._tracks_of(events, usable & is_async, usable)),
            "name_code": nullable(names),
            "name": events.name,
            "category": events.category,
            "arguments": pc.if_else(pc.equal(events.arguments, "{}"), None, events.arguments),
        }
        self._events.extend([filtered(pa.record_batch(columns, _EVENTS), usable)])

        rows = np.flatnonzero(_ROLES[phase] != NONE)
        ids = hashed(events.id[rows], names[rows]).view(np.int64)
        points = FlowPoints.joined([FlowPoints(rows, ids, _ROLES[phase[rows]]), *flows])
        points = points[usable[points.event]]
        numbers = self._count + np.cumsum(usable) - 1
        self._flows.append(FlowPoints(numbers[points.event], points.flow, points.role))
        self._count += int(usable.sum())

    def add_counters(self, ts: Int64s, tracks: Array, values: Array) -> None:
        usable = self._timely(ts, np.ones(len(ts), np.bool_))
        columns = [nullable(column) for column in (ts, tracks, values)]
        self._counters.extend([filtered(pa.record_batch(columns, schema=_COUNTERS), usable)])
        self._counter_count += int(usable.sum())

    def finish(self, clock: StatedClock) -> None:
        """Emit everything. It is an error if there is not one event."""
        for problem, counts in (
            (problems.SYSTEM_DATA_NOT_READ, +self.system_data),
            (problems.NOT_READ, +self.not_read),
        ):
            kinds = [f"{name} ({count:,})" for name, count in counts.most_common()]
            listed = ", ".join(kinds[:_KINDS_NAMED]) + " and more" * (len(kinds) > _KINDS_NAMED)
            self.flaws.report(problem, counts.total(), kinds=listed)
        if not self._count + self._counter_count:
            advice = next((flaw.message for flaw in self.flaws), "record again, with tracing on")
            raise InputError(self._source, "it holds no slice or counter that can be read", advice)
        self._emit()
        for flaw in self.flaws:
            self._sink.report(flaw.problem, flaw.count, **flaw.details)
        self._sink.state_clock(clock)
        self._sink.describe(self._count + self._counter_count)

    def _timely(self, ts: Int64s, usable: Mask) -> Mask:
        timely: Mask = usable & (ts > -_LATEST_NS) & (ts < _LATEST_NS)
        self.flaws.report(problems.MALFORMED, int(usable.sum() - timely.sum()))
        return timely

    def _name_codes(self, names: pa.DictionaryArray) -> Array:
        """Number names across batches. No name, or an empty one, is `NONE`."""
        data, bounds = byte_ranges(names.dictionary)
        lengths = np.diff(bounds)
        codes = np.where(lengths > 0, self._names.intern(data, bounds[:-1], lengths), NONE)
        return lookup(codes.astype(np.int32), to_numpy(names.indices))

    def _tracks_of(self, events: Events, is_async: Mask, usable: Mask) -> Array:
        """Move async slices to a track of their name, and wide instants to their process's."""

        def of_process(track: int, name: str | None = "instants") -> int:
            return self.tracks.number(Track(self.tracks.all[track].pid, None, name or "async"))

        tracks = events.track.copy()
        rows = np.flatnonzero(is_async)
        tracks[rows] = map_to_ids(of_process, nullable(tracks[rows]), events.name.take(rows))
        rows = np.flatnonzero(usable & events.is_of_process & np.isin(events.phase, list(b"iI")))
        tracks[rows] = map_to_ids(of_process, nullable(tracks[rows]))
        return tracks

    def _column(self, name: str, chosen: Mask | None = None) -> Array:
        """Gather a numeric column of all events, or of the chosen ones."""
        kind = to_numpy(pa.array([], _EVENTS.field(name).type)).dtype
        column = np.empty(self._count if chosen is None else chosen.sum(), kind)
        read = filled = 0
        for batch in self._events:
            part = to_numpy(batch[name])
            part = part if chosen is None else part[chosen[read : read + len(part)]]
            column[filled : filled + len(part)] = part
            read, filled = read + len(batch), filled + len(part)
        return column

    def _emit(self) -> None:
        kinds = self._column("kind")
        partners = self._partners(kinds)
        ends = self._column("end")
        closed = (kinds == Kind.BEGIN) & (partners != NONE)
        ends[closed] = self._column("ts")[partners[closed]]
        is_stray = (kinds == Kind.END) & (partners == NONE)
        self.flaws.report(problems.UNMATCHED_ENDS, int(is_stray.sum()))
        self.flaws.report(problems.UNFINISHED, int((ends[kinds <= Kind.WHOLE] == NEVER).sum()))
        if len(points := FlowPoints.joined(self._flows)):
            self._emit_flows(points, kinds, partners, ends)

        tracks = self.tracks.columns()
        titles = pa.array(map(self.tracks.title, self.tracks.all), pa.string())
        self._sink.emit("_tracks", tracks)
        self._emit_slices(pa.record_batch(dict(tracks, title=titles)), partners, ends)
        for batch in self._counters:
            title = titles.take(batch["track"]).dictionary_encode()
            columns = {"raw_ts": batch["ts"], "value": batch["value"], "_track": batch["track"]}
            self._sink.emit("counters", columns | {"track": title})

    def _partners(self, kinds: Array) -> Array:
        """Return the event that ends each begin, and the one that each end ends; or `NONE`."""
        paired = (kinds == Kind.BEGIN) | (kinds == Kind.END)
        stacks = self._column("stack", paired)
        order = np.lexsort((self._column("ts", paired), stacks))
        is_end = (kinds[paired] == Kind.END).view(np.uint8)
        found = pair(order, stacks, is_end, self._column("name_code", paired))
        partners = np.full(len(kinds), NONE, np.int32)
        partners[paired] = lookup(np.flatnonzero(paired).astype(np.int32), found)
        return partners

    def _emit_slices(self, tracks: pa.RecordBatch, partners: Array, ends: Int64s) -> None:
        late_rows, late_arguments = self._arguments_of_ends()
        first = 0
        for batch in self._events:
            is_slice = to_numpy(batch["kind"]) <= Kind.WHOLE
            rows, first = first + np.flatnonzero(is_slice), first + len(batch)
            slices = filtered(batch, is_slice)
            places = np.searchsorted(late_rows, partners[rows])
            has_more = late_rows[places] == partners[rows]
            more = late_arguments.take(nullable(places, has_more))
            own = tracks.select(["title", "pid", "tid"]).take(slices["track"])
            columns = {name: slices[name] for name in ("name", "category")} | {
                "raw_ts": slices["ts"],
                "_raw_end": nullable(ends[rows], ends[rows] != NEVER),
                "track": own["title"].dictionary_encode(),
                "pid": own["pid"],
                "tid": own["tid"],
                "arguments": _merged(slices["arguments"], more),
                "_track": slices["track"],
                "_stack": slices["stack"],
                "_slice": rows,
            }
            self._sink.emit("slices", columns)

    def _arguments_of_ends(self) -> tuple[Int64s, pa.Array]:
        """Return the ends that have arguments, followed by `NEVER`, and those arguments."""
        rows, arguments, first = [], [], 0
        for batch in self._events:
            wanted = (to_numpy(batch["kind"]) == Kind.END) & is_valid(batch["arguments"])
            rows.append(first + np.flatnonzero(wanted))
            arguments.append(batch["arguments"].filter(nullable(wanted)))
            first += len(batch)
        whole = pa.chunked_array(arguments, pa.string()).cast(pa.large_string()).combine_chunks()
        return np.concatenate([*rows, [NEVER]]), whole

    def _emit_flows(self, points: FlowPoints, kinds: Array, partners: Array, ends: Int64s) -> None:
        ts, events = self._column("ts"), points.event
        slices = np.where(kinds[events] == Kind.END, partners[events], events)
        if (is_loose := kinds[events] > Kind.END).any():
            slices[is_loose] = attached(events[is_loose], kinds, self._column("stack"), ts, ends)
        is_bound = slices != NONE
        self.flaws.report(problems.UNBOUND_FLOWS, int((~is_bound).sum()))
        self._sink.emit("_flows", arrows(points[is_bound], slices[is_bound], ts, ends))


def _merged(first: pa.Array, second: pa.Array) -> pa.Array:
    """Join the members of two columns of JSON objects."""
    if second.null_count == len(second):
        return first
    second = second.cast(pa.string())
    both = joined(pc.utf8_slice_codeunits(first, 0, -1), pc.utf8_replace_slice(second, 0, 1, ","))
    return pc.coalesce(both, first, second)

"""The track events of a Perfetto trace, as `Events` and counter values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    BUILTIN_CLOCK_MONOTONIC,
    TracePacket,
    TrackEvent,
)

from tracekit.columns.arrow import Array, Int64s, Mask, nullable
from tracekit.columns.groups import RunningSums, distinct, hashed
from tracekit.columns.rows import NONE
from tracekit.columns.strings import Names, map_to_ids
from tracekit.formats.perfetto.annotations import arguments_of, joined_by_owner
from tracekit.formats.perfetto.clocks import Clocks
from tracekit.formats.perfetto.framing import packet_batches
from tracekit.formats.perfetto.messages import Messages
from tracekit.formats.perfetto.state import Places, State, signed
from tracekit.formats.perfetto.tracks import TrackTree
from tracekit.formats.track_events import problems
from tracekit.formats.track_events.collector import Collector
from tracekit.formats.track_events.events import Events, FlowPoints, Role
from tracekit.model.reading import Capture, Sink

_PHASES = {
    TrackEvent.TYPE_SLICE_BEGIN: "B",
    TrackEvent.TYPE_SLICE_END: "E",
    TrackEvent.TYPE_INSTANT: "i",
}
_FLOW_FIELDS = {
    "flow_ids": Role.STEP,
    "flow_ids_old": Role.STEP,
    "terminating_flow_ids": Role.CLOSE,
    "terminating_flow_ids_old": Role.CLOSE,
}
# By `flow_direction`: none, in, out, and both.
_LEGACY_ROLES = np.array([NONE, Role.FINISH, Role.START, Role.STEP])
# Packets that are read, or that only describe the recording.
_EXPECTED = {
    *("track_event", "track_descriptor", "clock_snapshot", "trace_config", "trace_stats"),
    *("trace_uuid", "trace_provenance", "trace_attributes", "service_event", "system_info"),
    *("synchronization_marker", "extension_descriptor", "chrome_metadata", "chrome_events"),
    *("track_event_range_of_interest", "process_descriptor", "thread_descriptor", "ui_state"),
}
# A track event's typed arguments are messages other than these, and extensions from this number.
_READ_MESSAGES, _FIRST_EXTENSION = ("debug_annotations", "legacy_event"), 1000


def read(capture: Capture, sink: Sink) -> None:
    collector = Collector(capture.source, sink)

    def on_damage(offset: int, reason: str) -> None:
        collector.flaws.report(problems.DAMAGED, place=f"offset {offset}", reason=reason)

    with capture.path.open("rb") as file:
        state = State(packet_batches(file, on_damage))
        decoder, first, done = _Decoder(state, collector), 0, 0
        for packets in packet_batches(file, lambda *_: None):
            decoder.add(packets, Places.of(packets, first))
            first += len(packets)
            sink.advance(file.tell() - done)
            done = file.tell()
    collector.flaws.report(problems.MALFORMED, state.unparsed)
    collector.flaws.report(problems.EVENTS_DROPPED, state.drops)
    collector.finish(decoder.clocks.stated())


class _Decoder:
    def __init__(self, state: State, collector: Collector) -> None:
        self._state, self._collector = state, collector
        self.clocks = Clocks(state.snapshots)
        self._tree = TrackTree(state.descriptors, collector.tracks)
        self._counter_sums, self._scopes = RunningSums(), Names()
        # The last entry is for a packet without defaults.
        self._default_clocks = np.array([*(d.timestamp_clock_id for d in state.defaults), 0])
        uuids = [signed(each.track_event_defaults.track_uuid) for each in state.defaults]
        self._default_tracks = np.array([*uuids, 0], np.int64)

    def add(self, packets: Messages, places: Places) -> None:
        self._count_unread(packets)
        collector, events = self._collector, packets.message("track_event")
        defaults = self._state.defaults_at(places)
        ts, is_timed, is_placed = self._times(packets, events, places, defaults)

        usable = packets.has("track_event")
        is_remote = usable & (packets.number("machine_id") != 0)
        collector.not_read["events of other machines"] += int(is_remote.sum())
        usable &= ~is_remote
        is_malformed = usable & ~(is_timed & events.is_sound)
        collector.flaws.report(problems.MALFORMED, int(is_malformed.sum()))
        usable &= ~is_malformed
        needs_state = packets.number("sequence_flags") & TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
        is_lost = usable & (~is_placed | (needs_state != 0) & ~self._state.is_complete(places))
        collector.flaws.report(problems.STATE_LOST, int(is_lost.sum()))
        if len(rows := np.flatnonzero(usable & ~is_lost)):
            events = events if len(rows) == len(events) else events.take(rows)
            uuids = events.number("track_uuid", self._default_tracks[defaults[rows]])
            self._add_slices(events, places[rows], ts[rows], uuids)
            self._add_counters(events, places[rows], ts[rows], uuids, defaults[rows])

    def _count_unread(self, packets: Messages) -> None:
        fields = packets.descriptor.fields_by_number
        payloads = set(packets.descriptor.oneofs_by_name["data"].fields)
        for tag, count in packets.tag_counts.items():
            field = fields.get(tag >> 3)
            if field is None:
                self._collector.not_read["packets of other kinds"] += count
            elif field in payloads and field.name not in _EXPECTED:
                self._collector.system_data[field.name] += count

    def _times(
        self, packets: Messages, events: Messages, places: Places, defaults: Int64s
    ) -> tuple[Int64s, Mask, Mask]:
        """Return each packet's time, whether it has one, and whether its clock is known."""
        is_legacy = events.has("timestamp_absolute_us")
        is_timed = packets.has("timestamp")
        clocks = packets.number("timestamp_clock_id", self._default_clocks[defaults])
        ts, is_placed = np.zeros(len(packets), np.int64), np.zeros(len(packets), np.bool_)
        times = packets.number("timestamp")
        is_legacy &= ~is_timed
        clocks[is_legacy] = BUILTIN_CLOCK_MONOTONIC
        times[is_legacy] = events.number("timestamp_absolute_us")[is_legacy] * 1000
        is_timed |= is_legacy
        ts[is_timed], is_placed[is_timed] = self.clocks.convert(
            places[is_timed], clocks[is_timed], times[is_timed]
        )
        return ts, is_timed, is_placed

    def _add_slices(self, events: Messages, places: Places, ts: Int64s, uuids: Int64s) -> None:
        types, legacy = events.number("type"), events.message("legacy_event")
        # A legacy event has the phases and ids of Chrome's JSON.
        phase = legacy.number("phase").astype(np.uint8)
        for number, letter in _PHASES.items():
            phase[(types == number) & (phase == 0)] = ord(letter)
        is_other = (phase == 0) & (types != TrackEvent.TYPE_COUNTER)
        self._collector.not_read["events of other types"] += int(is_other.sum())
        self._collector.not_read["typed arguments"] += _typed_arguments(events)

        tracks, categories = self._tree.numbers(uuids), self._categories(events, places)
        iids = events.number("name_iid", legacy.number("name_iid"))
        interned = self._state.interned("event_names", places, iids)
        names = pc.coalesce(events.text("name").dictionary_decode(), interned)
        found = Events(
            phase,
            ts,
            np.where(legacy.has("duration_us"), legacy.number("duration_us") * 1000, NONE),
            tracks,
            uuids,
            self._legacy_ids(legacy, tracks, categories),
            np.isin(legacy.number("instant_event_scope"), (1, 2)),
            legacy.number("bind_to_enclosing") != 0,
            names.dictionary_encode(),
            categories,
            arguments_of(events, places, self._state),
        )
        roles = _LEGACY_ROLES[legacy.number("flow_direction").clip(0, 3)]
        flows = [FlowPoints(np.arange(len(roles)), legacy.number("bind_id"), roles)[roles != NONE]]
        for field, role in _FLOW_FIELDS.items():
            rows, ids = events.numbers(field)
            flows.append(FlowPoints(rows, ids, np.full(len(rows), role)))
        self._collector.add(found, phase != 0, *flows)

    def _categories(self, events: Messages, places: Places) -> pa.Array:
        owners, iids = events.numbers("category_iids")
        interned = self._state.interned("event_categories", places[owners], iids)
        inline_owners, inline = events.texts("categories")
        return pc.coalesce(
            joined_by_owner(interned, owners, len(events)),
            joined_by_owner(inline.dictionary_decode(), inline_owners, len(events)),
        ).dictionary_encode()

    def _legacy_ids(self, legacy: Messages, tracks: Array, categories: pa.Array) -> Int64s:
        ids = legacy.number("local_id", legacy.number("global_id", legacy.number("unscoped_id")))
        if not legacy.tag_counts:
            return ids
        every = self._collector.tracks.all
        pids = map_to_ids(lambda track: self._scopes.code(str(every[track].pid)), nullable(tracks))
        scopes = map(self._scopes.encode, (categories, legacy.text("id_scope")))
        return hashed(ids, np.where(legacy.has("local_id"), pids, NONE), *scopes).view(np.int64)

    def _add_counters(
        self, events: Messages, places: Places, ts: Int64s, uuids: Int64s, defaults: Int64s
    ) -> None:
        """Besides counter events, any event may carry readings, such as its thread's CPU time."""
        rows = np.flatnonzero(events.number("type") == TrackEvent.TYPE_COUNTER)
        reals = events.number("double_counter_value").view(np.float64)
        values = np.where(events.has("double_counter_value"), reals, events.number("counter_value"))
        parts = [(rows, uuids[rows], values[rows])]
        for name, kind in (("extra_counter", np.int64), ("extra_double_counter", np.float64)):
            rows, bits = events.numbers(f"{name}_values")
            tracks = self._extra_tracks(events, f"{name}_track_uuids", rows, defaults)
            self._collector.flaws.report(problems.MALFORMED, int((tracks == 0).sum()))
            parts.append((rows[tracks != 0], tracks[tracks != 0], bits.view(kind)[tracks != 0]))
        rows, uuids, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(rows, kind="stable")
        rows, uuids, values = rows[order], uuids[order], values[order]

        groups, firsts = distinct(uuids)
        counters = [self._tree.counter(uuid) for uuid in uuids[firsts].tolist()]
        is_delta = np.array([each.is_incremental for each in counters], np.bool_)[groups]
        # An incremental counter starts again from 0 when its sequence's state is cleared.
        deltas = places[rows[is_delta]]
        keys = hashed(uuids[is_delta], deltas.sequence, self._state.generation(deltas))
        values[is_delta] = self._counter_sums.add(keys.view(np.int64), values[is_delta])
        values *= np.array([each.unit_multiplier or 1 for each in counters], np.float64)[groups]
        self._collector.add_counters(ts[rows], self._tree.numbers(uuids), values)

    def _extra_tracks(self, events: Messages, field: str, rows: Int64s, defaults: Int64s) -> Int64s:
        """Return the track of each reading: from its event's list, or else the default list."""
        ranks = np.arange(len(rows)) - np.searchsorted(rows, rows)
        owners, listed = events.numbers(field)

        def default(index: int, rank: int) -> int:
            uuids = (
                getattr(self._state.defaults[index].track_event_defaults, field)
                if index >= 0
                else ()
            )
            return signed(uuids[rank]) if rank < len(uuids) else 0

        groups, firsts = distinct(defaults[rows], ranks)
        usual = map(default, defaults[rows[firsts]].tolist(), ranks[firsts].tolist())
        places = np.minimum(np.searchsorted(owners, rows) + ranks, len(owners))
        own = np.where(np.append(owners, NONE)[places] == rows, np.append(listed, 0)[places], 0)
        return np.where(events.has(field)[rows], own, np.array(list(usual), np.int64)[groups])


def _typed_arguments(events: Messages) -> int:
    def is_typed(number: int) -> bool:
        field = events.descriptor.fields_by_number.get(number)
        if field is None:
            return number >= _FIRST_EXTENSION
        return field.message_type is not None and field.name not in _READ_MESSAGES

    return sum(count for tag, count in events.tag_counts.items() if is_typed(tag >> 3))

"""Deriving `points`, `journeys`, `sightings`, `exchanges` and `hops`, in one pass over time."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, labels, null_if_negative, nullable
from tracekit.columns.groups import distinct
from tracekit.columns.parallel import made_ahead
from tracekit.columns.rows import NONE
from tracekit.columns.strings import Names
from tracekit.correlate.traffic import hops
from tracekit.correlate.traffic.builder import JourneyBuilder, JourneyWindow
from tracekit.correlate.traffic.hops import Hops, exchange_hops, journey_hops
from tracekit.correlate.traffic.journeys import JourneyBatch, Journeys, Outcome, Stops
from tracekit.correlate.traffic.packets import PROTOCOL_NAMES, TCP, Content, has_mark
from tracekit.correlate.traffic.pairing.candidates import PairedBy
from tracekit.correlate.traffic.pairing.messages import MessagePairer
from tracekit.correlate.traffic.pairing.pairer import Paired, Pairer
from tracekit.model.catalog.network import Mark
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Columns, Values
from tracekit.model.tables import DerivedSink, Tables

AMBIGUOUS_PACKETS = Problem(
    "ambiguous_packets",
    "warning",
    "{count} packets look just like their neighbours, of which one is missing, so they were not "
    "followed from point to point; a longer snap length or a counter in the payload would help",
)
AMBIGUOUS_REQUESTS = Problem(
    "ambiguous_requests",
    "info",
    "{count} requests are left out of `exchanges`, as several were in flight and nothing says "
    "which reply is whose",
)


def derive(tables: Tables, sink: DerivedSink) -> None:
    builder = JourneyBuilder(tables)
    messages = MessagePairer(tables, builder.points, sink)
    pairer, writer = Pairer(builder, messages), Writer(builder, messages.endpoints, sink)
    for window in made_ahead(builder.windows()):
        paired = pairer.pair(window)
        writer.write_journeys(window, paired.pool)
        writer.write_exchanges(paired)
        journeys = window.batch.journeys
        doubtful = np.count_nonzero(journeys.doubtful_origin | journeys.doubtful_fate)
        sink.report(AMBIGUOUS_PACKETS, int(doubtful))
    if rest := pairer.finish():
        writer.write_exchanges(rest)
    sink.report(AMBIGUOUS_REQUESTS, pairer.doubtful_count)
    if pairer.doubtful_count:
        sink.emit("_unpaired", {"requests": pairer.doubtful_count})
    writer.write_points()


_OUTCOME_NAMES = [outcome.name.lower() for outcome in Outcome]


class Writer:
    def __init__(self, builder: JourneyBuilder, endpoints: Names, sink: DerivedSink) -> None:
        self._endpoint_names, self._addresses = endpoints, pa.array([], pa.string())
        self._builder, self._points, self._sink = builder, builder.points, sink
        self._source_names = [source.name for source in self._points.sources]
        self._machine_names = sorted({source.machine for source in self._points.sources})
        machines = (self._machine_names.index(source.machine) for source in self._points.sources)
        self._machine_of_source = np.fromiter(machines, np.int32)

    def write_points(self) -> None:
        for point in self._points.all:
            self._sink.emit(
                "points", asdict(point) | {"_device": self._points.devices.get(point.point)}
            )

    def write_journeys(self, window: JourneyWindow, pool: JourneyBatch) -> None:
        """The window's journeys are the last of `pool`, where their conclusions are final."""
        journeys = pool.journeys[len(pool.journeys) - len(window.batch.journeys) :]
        if not len(journeys):
            return
        conclusions, stops, last = journeys.conclusions, pool.stops, journeys.last_stop
        ends = pool.passing_times()[last]
        columns: dict[str, Values] = {
            "journey": journeys.id,
            "ts": journeys.ts,
            "dur": ends - journeys.ts,
            "protocol": _text(journeys.content.protocol, PROTOCOL_NAMES),
            **self._endpoints(journeys.content, slice(None)),
            "outcome": _text(conclusions.outcome, _OUTCOME_NAMES),
            "retransmission": has_mark(journeys.marks, Mark.RESENT),
            "_exchange": _numbers(conclusions.exchange),
            "_points": _numbers(journeys.stop_count.astype(np.int32)),
            "_first_point": self._point_names(stops.point[journeys.first_stop]),
        }
        if (dropped := conclusions.outcome == Outcome.DROPPED).any():
            last = np.where(dropped, journeys.first_stop + conclusions.last_whole_stop, last)
            reasons = np.where(dropped, stops.handling.reason[last], NONE)
            columns["drop_reason"] = _text(reasons, self._builder.event_reader.reasons.all)
            columns["_missed_point"] = self._point_names(
                np.where(dropped, conclusions.missed_point, NONE)
            )
        self._sink.emit("journeys", columns | {"_last_point": self._point_names(stops.point[last])})
        sightings = window.sightings
        self._sink.emit(
            "sightings",
            {
                "journey": sightings.journey + journeys.id[0],
                "point": self._point_names(sightings.point),
                "ts": sightings.ts,
                "source": _text(sightings.source, self._source_names),
                "frame": _numbers(window.frames),
            },
        )

    def write_exchanges(self, paired: Paired) -> None:
        pool, exchanges = paired.pool, paired.exchanges
        journeys, stops = pool.journeys, pool.stops
        request, reply, last = exchanges.first_request, exchanges.first_reply, exchanges.last_reply
        exits = journeys.first_stop + journeys.exit
        entry = journeys.first_stop[request] + journeys.entry[request]
        starts = stops.first_ts[entry]
        # A stream that the client reset has an end, but no reply.
        is_given_up = (last != NONE) & (reply == NONE)
        answered = (last != NONE) & ~is_given_up
        answered &= journeys.conclusions.outcome[last] != Outcome.DROPPED
        if (fell_short := journeys.conclusions.fell_short[last]).any():
            answered &= ~fell_short | (stops.point[exits[last]] == stops.point[entry])
        ends = np.maximum(stops.last_ts[exits[last]], starts)
        first_bytes = stops.first_ts[exits[reply]].clip(starts, ends)
        # If the first segment was dropped, it is not known which attempt brought the first byte.
        has_first_byte = answered & (journeys.conclusions.outcome[reply] != Outcome.DROPPED)
        is_sized = answered & (journeys.content.protocol[last] == TCP)
        is_sized &= ~has_mark(journeys.marks[last], Mark.RESENT)
        self._sink.emit(
            "exchanges",
            {
                "exchange": paired.ids,
                "ts": starts,
                "dur": nullable(ends - starts, answered),
                "first_byte_dur": nullable(first_bytes - starts, has_first_byte),
                "protocol": _text(exchanges.protocol, list(PairedBy.__members__)),
                **self._endpoints(journeys.content, request),
                "request_journey": journeys.id[request],
                "reply_journey": nullable(journeys.id[reply], reply != NONE),
                "connection": _numbers(journeys.connection[request]),
                "_endpoint": self._endpoint_names.column(exchanges.endpoint),
                "_error": nullable(exchanges.error > 0, exchanges.error != NONE),
                "_ends_in_repair": has_mark(journeys.marks[last], Mark.REPAIR) & answered,
                "_given_up_ts": nullable(journeys.ts[last], is_given_up),
                "_reply_bytes": nullable(_reply_bytes(journeys, reply, last), is_sized),
                "_point": self._point_names(stops.point[entry]),
                "_server_point": self._point_names(stops.point[journeys.last_stop[request]]),
            },
        )
        tiles = exchange_hops(pool, exchanges[answered], paired.ids[answered], ends[answered])
        self._write_hops(tiles, stops)
        if len(stops) > len(journeys):
            self._write_hops(journey_hops(pool, ~paired.is_held, tiles), stops)

    def _write_hops(self, found: Hops, stops: Stops) -> None:
        sources = stops.source[found.from_stop], stops.source[found.to_stop]
        server_rtt = self._builder.packet_reader.connections.server_rtt[found.connection]
        machines = [self._machine_of_source[source] for source in sources]
        columns: dict[str, Values] = {
            "journey": _numbers(found.journey),
            "exchange": _numbers(found.exchange),
            "hop": _numbers(found.number.astype(np.int32)),
            "ts": found.ts,
            "dur": found.end - found.ts,
            "kind": _text(found.kind, hops.KIND_NAMES),
            "from_point": self._point_names(stops.point[found.from_stop]),
            "to_point": self._point_names(stops.point[found.to_stop]),
            "error_ns": _numbers(self._points.errors[sources]),
            "_connection": _numbers(found.connection),
            "_protocol": _text(found.protocol, list(PairedBy.__members__)),
            "_path_ns": _numbers(np.where(found.kind == hops.TURN, server_rtt, NONE)),
            "_from_machine": _text(machines[0], self._machine_names),
            "_to_machine": _text(machines[1], self._machine_names),
        }
        if self._builder.event_reader.devices.all:
            handling = stops.handling
            for end, rows in (("from", found.from_stop), ("to", found.to_stop)):
                columns[f"_{end}_cpu"] = _numbers(handling.cpu[rows].astype(np.int32))
                columns[f"_{end}_tid"] = _numbers(handling.tid[rows].astype(np.int32))
            freed = handling.freed_ts[found.from_stop].astype(np.int64)
            inside = (machines[0] != machines[1]) & (freed >= found.ts) & (freed <= found.end)
            columns["_handover_ts"] = nullable(freed, inside)
            columns["_queued_ts"] = _numbers(handling.queued_ts[found.to_stop].astype(np.int64))
        self._sink.emit("hops", columns)

    def _endpoints(self, content: Content, rows: Int64s | slice) -> Columns:
        addresses = self._builder.packet_reader.addresses.all
        if added := addresses[len(self._addresses) :]:
            self._addresses = pa.concat_arrays([self._addresses, pa.array(added, pa.string())])
        return {
            "src": self._address_names(content.src[rows]),
            "dst": self._address_names(content.dst[rows]),
            "src_port": _numbers(content.src_port[rows]),
            "dst_port": _numbers(content.dst_port[rows]),
        }

    def _address_names(self, codes: Array) -> Values:
        groups, firsts = distinct(codes)
        if len(firsts) == 1:
            return str(self._addresses[codes[0]].as_py())
        return labels(groups, self._addresses.take(nullable(codes[firsts])))

    def _point_names(self, codes: Array) -> Values:
        return _text(codes, [point.point for point in self._points.all])


def _reply_bytes(journeys: Journeys, first: Int64s, last: Int64s) -> Int64s:
    content = journeys.content
    size: Int64s = (content.seq[last] - content.seq[first]).astype(np.int64) + content.length[last]
    return size


def _text(codes: Array, names: Sequence[str]) -> Values:
    """Make the column `names[codes]`. One value for all rows takes no memory."""
    if _is_constant(codes):
        return None if codes[0] == NONE else names[codes[0]]
    return labels(codes, names)


def _numbers(values: Array) -> Values:
    if _is_constant(values):
        return None if values[0] == NONE else int(values[0])
    return null_if_negative(values)


def _is_constant(values: Array) -> bool:
    return len(values) > 0 and values[0] == values[-1] and bool((values == values[0]).all())

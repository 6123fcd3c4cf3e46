"""Each connection's handshakes and stalls, and each service's round trip and throughput."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Int64s, filtered, is_in, is_valid, nullable, to_numpy
from tracekit.columns.groups import hashed
from tracekit.columns.intervals import MILLISECOND, SECOND, History
from tracekit.columns.rows import NEVER, NO_ROWS, changes
from tracekit.columns.strings import endpoint_keys, hashed_text, map_to_ids, map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.cases import wait_colour
from tracekit.converters.timeline.services import MOST_SERVICES, ServiceRows
from tracekit.converters.timeline.shapes import Colour, Counters, Shape, Slices
from tracekit.model.catalog.connections import STALL_WAITS
from tracekit.model.catalog.network import Mark
from tracekit.model.catalog.waits import KINDS
from tracekit.model.tables import Tables

# As for an interface's throughput, bins start at 10 ms and widen tenfold until they are few.
_NARROWEST_BIN_NS, _MOST_BINS = 10 * MILLISECOND, 10_000

# Its span has this name too.
TLS_HANDSHAKE = "TLS handshake"
_FACTS = ("connection", "outcome", "rtt_ns", "retransmissions", "zero_windows", "server_name")
_FACTS_OF_TLS = ("connection", "server_name")
_ROUTE = ("src", "src_port", "dst", "dst_port", "source")
# Waiting for round trips and bandwidth is what any transfer does.
_TROUBLES = [stall for stall, (kind, *_) in STALL_WAITS.items() if not KINDS[kind].is_own_time]


def draw_handshakes(canvas: Canvas, services: ServiceRows) -> Iterator[Shape]:
    """The lookup before a connection is an exchange, and is drawn under its resolver."""
    hellos = _Hellos(canvas.tables)
    for batch in canvas.batches("connections", ["dur", "connect_dur", "tls_dur", *_ROUTE, *_FACTS]):
        batch = filtered(batch, services.services_of(to_numpy(batch["connection"])) >= 0)
        has_failed = is_in(batch["outcome"], "refused", "unanswered")
        is_open, hello = is_valid(batch["connect_dur"]), hellos.of(batch)
        opened = np.flatnonzero(is_open | has_failed)
        secured = np.flatnonzero(is_valid(batch["tls_dur"]) & (hello != NEVER))
        if not len(own := np.append(opened, secured)):
            continue
        rows, is_tcp = batch.take(own), np.arange(len(own)) < len(opened)
        facts = batch.take(nullable(own, is_tcp))
        opening = to_numpy(pc.coalesce(rows["connect_dur"], rows["dur"]))
        name = map_to_text(
            _handshake_name, nullable(is_tcp), nullable(is_open[own]), rows["outcome"]
        )
        yield Slices(
            "handshake",
            services.tracks(services.rows_of(to_numpy(rows["connection"]))),
            np.where(is_tcp, to_numpy(rows["ts"]), hello[own]),
            np.where(is_tcp, opening, to_numpy(rows["tls_dur"])),
            name,
            {fact: (rows if fact in _FACTS_OF_TLS else facts)[fact] for fact in _FACTS},
            colour=np.where(has_failed[own] & is_tcp, Colour.RED, Colour.ORANGE),
        )
        service, rtt = services.services_of(to_numpy(rows["connection"])), to_numpy(facts["rtt_ns"])
        if (known := (rtt >= 0) & (service < MOST_SERVICES)).any():
            counter = partial(services.counter, name="Round trip of handshakes (ms)")
            track = map_to_ids(counter, nullable(service[known]))
            yield Counters(track, to_numpy(rows["ts"])[known], rtt[known] / MILLISECOND)


def _handshake_name(is_tcp: bool, is_open: bool, outcome: str) -> str:
    if not is_tcp:
        return TLS_HANDSHAKE
    return "TCP handshake" if is_open else f"TCP handshake: {outcome}"


class _Hellos:
    """When each connection's ClientHello was sent."""

    def __init__(self, tables: Tables) -> None:
        parts = [(NO_ROWS,) * 3]
        for batch in tables.batches("_conversations", ["ts", "raw_ts", "raw_hello", *_ROUTE]):
            rows = filtered(batch, is_valid(batch["raw_hello"]) & is_valid(batch["ts"]))
            ts, raw_ts, raw_hello = map(to_numpy, rows.columns[:3])
            parts.append((_route_keys(rows), ts, ts + raw_hello - raw_ts))
        keys, starts, hellos = map(np.concatenate, zip(*parts, strict=True))
        self._latest = History(keys, starts, np.arange(len(keys)))
        self._starts, self._hellos = np.append(starts, NEVER), np.append(hellos, NEVER)

    def of(self, connections: pa.RecordBatch) -> Int64s:
        """Return `NEVER` where there is none."""
        ts = to_numpy(connections["ts"])
        found = self._latest.at(_route_keys(connections), ts + to_numpy(connections["dur"]))
        return np.where(self._starts[found] >= ts, self._hellos[found], NEVER)


def _route_keys(rows: pa.RecordBatch) -> Int64s:
    return hashed(endpoint_keys(rows, "src", "dst"), hashed_text(rows["source"])).view(np.int64)


def draw_stalls(canvas: Canvas, services: ServiceRows) -> Iterator[Shape]:
    for batch in canvas.batches("_tcp_stalls", ["dur", "connection", "from_client", "stall"]):
        is_drawn = services.rows_of(to_numpy(batch["connection"])) >= 0
        if len(rows := filtered(batch, is_drawn & is_in(batch["stall"], *_TROUBLES))):
            yield Slices(
                "stall",
                services.tracks(services.rows_of(to_numpy(rows["connection"])), "Stalls"),
                to_numpy(rows["ts"]),
                to_numpy(rows["dur"]),
                map_to_text(_stall_name, rows["stall"], rows["from_client"]),
                {"connection": rows["connection"]},
                colour=map_to_ids(lambda stall: wait_colour(STALL_WAITS[stall][0]), rows["stall"]),
            )


def _stall_name(stall: str, from_client: bool) -> str:
    name, *reasons = STALL_WAITS[stall]
    kind = KINDS[name]
    return kind.fill(kind.phrases.get(reasons[from_client], kind.phrase), "", None)


class Throughput:
    """The bits per second of each service, in both directions together."""

    def __init__(self, canvas: Canvas, services: ServiceRows) -> None:
        self._services, (self._start, self._end) = services, canvas.span
        self._width = _NARROWEST_BIN_NS
        while self._end - self._start > self._width * _MOST_BINS:
            self._width *= 10
        # What is left after the last whole bin joins it, or a sliver's rate would leap.
        self._bytes = np.zeros((MOST_SERVICES, max((self._end - self._start) // self._width, 1)))

    def add(self, packets: pa.RecordBatch) -> None:
        service = self._services.services_of(to_numpy(packets["connection"]))
        is_copy = to_numpy(packets["_marks"], 0) & int(Mark.COPY | Mark.MIRRORED) != 0
        counts = (service >= 0) & (service < MOST_SERVICES) & ~is_copy
        count = self._bytes.shape[1]
        bins = ((to_numpy(packets["ts"]) - self._start) // self._width).clip(0, count - 1)
        places, lengths = (service * count + bins)[counts], to_numpy(packets["len"], 0)[counts]
        self._bytes += np.bincount(places, lengths, self._bytes.size).reshape(self._bytes.shape)

    def shapes(self) -> Iterator[Shape]:
        edges = self._start + np.arange(self._bytes.shape[1] + 1) * self._width
        edges[-1] = self._end
        for service in np.flatnonzero(self._bytes.any(axis=1) & (self._end > self._start)).tolist():
            rates = np.append(self._bytes[service] * 8 * SECOND / np.diff(edges), 0)
            steps = changes(rates)
            track = self._services.counter(service, "Throughput (bit/s)")
            yield Counters(np.full(steps.sum(), track, np.int32), edges[steps], rates[steps])

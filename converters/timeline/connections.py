"""Each connection's handshakes and stalls, and each service's round trip and throughput."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import as_text, filtered, is_in, nullable, to_numpy
from tracekit.columns.intervals import MILLISECOND, SECOND
from tracekit.columns.rows import changes
from tracekit.columns.strings import map_to_ids, map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.cases import wait_colour
from tracekit.converters.timeline.services import MOST_SERVICES, ServiceRows
from tracekit.converters.timeline.shapes import Colour, Counters, Shape, Slices
from tracekit.model.catalog.connections import STALL_WAITS
from tracekit.model.catalog.network import Mark
from tracekit.model.catalog.waits import KINDS

# As for an interface's throughput, bins start at 10 ms and widen tenfold until they are few.
_NARROWEST_BIN_NS, _MOST_BINS = 10 * MILLISECOND, 10_000

_FACTS = ("connection", "outcome", "rtt_ns", "retransmissions", "zero_windows", "server_name")
_HANDSHAKES = f"""
select ts, coalesce(connect_dur, dur) as dur, service, {", ".join(_FACTS)},
       'TCP handshake' || if(connect_dur is null, ': ' || outcome, '') as name
from drawn where connect_dur is not null or outcome in ('refused', 'unanswered')
union all by name
select hello.ts + raw_hello - hello.raw_ts as ts, tls_dur as dur, connection,
       drawn.server_name, 'TLS handshake' as name
from drawn join _conversations hello using (src, src_port, dst, dst_port, source)
where hello.ts between drawn.ts and drawn.ts + drawn.dur and tls_dur + raw_hello is not null
order by ts, connection, name
"""
# Waiting for round trips and bandwidth is what any transfer does.
_TROUBLES = [stall for stall, (kind, *_) in STALL_WAITS.items() if not KINDS[kind].is_own_time]


def draw_handshakes(canvas: Canvas, services: ServiceRows) -> Iterator[Shape]:
    """The lookup before a connection is an exchange, and is drawn under its resolver."""
    if not services.connections.nbytes:
        return
    for rows in canvas.tables.sql_batches(_HANDSHAKES, drawn=services.connections):
        has_failed = is_in(rows["outcome"], "refused", "unanswered")
        yield Slices(
            "handshake",
            services.tracks(services.rows_of(to_numpy(rows["connection"]))),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            as_text(rows["name"]),
            {name: rows[name] for name in _FACTS},
            colour=np.where(has_failed, Colour.RED, Colour.ORANGE),
        )
        service, rtt = to_numpy(rows["service"]), to_numpy(rows["rtt_ns"])
        if (known := (rtt >= 0) & (service < MOST_SERVICES)).any():
            counter = partial(services.counter, name="Round trip of handshakes (ms)")
            track = map_to_ids(counter, nullable(service[known]))
            yield Counters(track, to_numpy(rows["ts"])[known], rtt[known] / MILLISECOND)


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

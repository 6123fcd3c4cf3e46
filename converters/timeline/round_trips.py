"""How the round trip of the diagnosis's connections changes, as Wireshark's `ack_rtt` times it."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Int64s, Mask, filtered, to_numpy
from tracekit.columns.groups import find
from tracekit.columns.intervals import MILLISECOND
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.services import ServiceRows
from tracekit.converters.timeline.shapes import Counters
from tracekit.converters.timeline.tracks import Section
from tracekit.model.catalog.network import Mark

_FIELDS = ("src_port", "tcp_seq", "tcp_ack", "payload_len")
# Of a bulk transfer's segments in one batch, evenly spaced ones are timed.
_MOST_TIMED = 1000


def draw(canvas: Canvas, services: ServiceRows, packets: pa.RecordBatch) -> Iterator[Counters]:
    """Give each end a counter under its connection. An ACK in a later batch is not awaited."""
    connections = to_numpy(packets["connection"])
    for connection, client_port in services.diagnosed.items():
        if not (is_own := connections == connection).any():
            continue
        own, row = filtered(packets, is_own), services.rows_of(np.array([connection]))
        ts, marks = to_numpy(own["ts"]), to_numpy(own["_marks"], 0)
        port, seq, ack, length = (
            to_numpy(pc.coalesce(own[f"inner_{name}"], own[name])).astype(np.int64)
            for name in _FIELDS
        )
        is_seen = (seq >= 0) & (marks & int(Mark.COPY) == 0)
        for end, is_receiver in (("client", port == client_port), ("server", port != client_port)):
            sent, acked = _timed(
                is_seen & ~is_receiver & (length > 0),
                marks & int(Mark.RESENT | Mark.PROBE) != 0,
                (seq + length) & 0xFFFFFFFF,
                np.where(is_seen & is_receiver, ack, -1),
            )
            if len(sent):
                name, parent = f"Time to the {end}'s ACK (ms)", int(services.tracks(row)[0])
                track = canvas.tracks.get(parent, name, Section.COUNTERS, is_counter=True)
                times = (ts[acked] - ts[sent]) / MILLISECOND
                yield Counters(np.full(len(sent), track, np.int32), ts[acked], times)


def _timed(is_data: Mask, is_repeat: Mask, ends: Int64s, acks: Int64s) -> tuple[Int64s, Int64s]:
    """Pair segments with their first ACKs, unless any was sent again in between (Karn's rule)."""
    sent = np.flatnonzero(is_data & ~is_repeat)
    sent = sent[:: len(sent) // _MOST_TIMED + 1]
    acked, repeats = find(ends[sent], acks), np.cumsum(is_data & is_repeat)
    is_timed = (acked > sent) & (repeats[acked] == repeats[sent])
    return sent[is_timed], acked[is_timed]

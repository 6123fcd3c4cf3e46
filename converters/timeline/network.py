"""Each interface's packets, and the counters, which go under the interface that they name."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import filtered, is_valid, labels, nullable, to_numpy
from tracekit.columns.groups import distinct
from tracekit.columns.strings import joined, map_to_ids, map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Counters, Shape, Slices
from tracekit.converters.timeline.tracks import Section
from tracekit.model.diagnostics import Problem

NOT_A_NUMBER = Problem(
    "counter_values_not_drawn", "warning", "{count} counter values are not finite and are not drawn"
)

_IP_LAYER = (
    *("src", "dst", "ip_proto", "ip_id", "src_port", "dst_port"),
    *("tcp_seq", "tcp_ack", "tcp_flags", "payload_len"),
)
_ARGUMENTS = ("frame", "direction", "len", *_IP_LAYER, *(f"inner_{name}" for name in _IP_LAYER))
_TCP_FLAGS = ("FIN", "SYN", "RST", "PSH", "ACK", "URG", "ECE", "CWR")

# The place of each interface among those of its source's group.
_Places = dict[tuple[int, str], int]


def draw(canvas: Canvas) -> Iterator[Shape]:
    places: _Places = {}
    columns = ["interface", "protocol", "cap_len", *_ARGUMENTS]
    for source, rows in canvas.by_source("packets", columns):
        track = map_to_ids(partial(_packet_track, canvas, places, source), rows["interface"])
        cap_len = to_numpy(rows["cap_len"])
        arguments = {name: rows[name] for name in _ARGUMENTS}
        arguments["cap_len"] = nullable(
            cap_len, (cap_len != to_numpy(rows["len"])) & (cap_len >= 0)
        )
        yield Slices("packet", track, to_numpy(rows["ts"]), None, _names(rows), arguments)
    for source, rows in canvas.by_source("counters", ["track", "value"]):
        if len(rows := finite_counters(canvas, rows)):
            track = map_to_ids(partial(_counter_track, canvas, places, source), rows["track"])
            yield Counters(track, to_numpy(rows["ts"]), to_numpy(rows["value"]))


def finite_counters(canvas: Canvas, rows: pa.RecordBatch) -> pa.RecordBatch:
    finite = is_valid(rows["value"]) & np.isfinite(to_numpy(rows["value"]))
    canvas.report(NOT_A_NUMBER, len(rows) - int(finite.sum()))
    return filtered(rows, finite)


def _packet_track(canvas: Canvas, places: _Places, source: str, interface: str | None) -> int:
    group, interface = canvas.source_group(source), interface or source
    place = places.setdefault((group, interface), 2 * len(places))
    return canvas.tracks.get(group, f"{interface} packets", Section.NETWORK, place)


def _counter_track(canvas: Canvas, places: _Places, source: str, name: str) -> int:
    group = canvas.source_group(source)
    for (owner, interface), place in places.items():
        if owner == group and name.startswith(f"{interface} "):
            return canvas.tracks.get(group, name, Section.NETWORK, place + 1, is_counter=True)
    return canvas.tracks.get(group, name, Section.COUNTERS, is_counter=True)


def _names(packets: pa.RecordBatch) -> pa.Array:
    """Name packets like `TCP 10.0.0.1:40000 → 10.0.0.2:80 [SYN]`, by their innermost layer."""
    parts = ["src", "dst", "src_port", "dst_port", "tcp_flags"]
    packets = packets.select(["protocol", *parts, *(f"inner_{part}" for part in parts)])
    groups, firsts = distinct(*packets.columns)
    # A scan has as many flows as packets, so even the distinct rows stay in columns.
    flows = packets.take(nullable(firsts))
    tunnelled = flows["inner_src"].is_valid()
    src, dst, src_port, dst_port, flags = (
        pc.if_else(tunnelled, _plain(flows[f"inner_{part}"]), _plain(flows[part])) for part in parts
    )
    route = joined(" ", _endpoint(src, src_port), " → ", _endpoint(dst, dst_port))
    protocol = _plain(flows["protocol"]).fill_null("packet")
    names = joined(protocol, route.fill_null(""), _plain(map_to_text(_flag_names, flags)))
    return labels(groups, names)


def _endpoint(address: pa.Array, port: pa.Array) -> pa.Array:
    host = pc.if_else(pc.match_substring(address, ":"), joined("[", address, "]"), address)
    return pc.coalesce(joined(host, ":", port.cast(pa.string())), address)


def _flag_names(flags: int | None) -> str:
    names = [name for bit, name in enumerate(_TCP_FLAGS) if (flags or 0) >> bit & 1]
    return f" [{', '.join(names)}]" if names else ""


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

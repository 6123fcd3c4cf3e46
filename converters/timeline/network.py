"""The packets, and the counters, which go under the interface that they name."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import (
    TEXT,
    Array,
    Mask,
    as_text,
    filtered,
    is_in,
    is_valid,
    labels,
    null_if_negative,
    nullable,
    plain,
    to_numpy,
)
from tracekit.columns.groups import distinct_by_hash, rows_by_group
from tracekit.columns.parallel import ordered_map
from tracekit.columns.rows import NONE
from tracekit.columns.strings import endpoints, joined, known_joined, map_to_ids, map_to_text
from tracekit.converters import marks
from tracekit.converters.timeline import round_trips
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.connections import Throughput
from tracekit.converters.timeline.journeys import has_hops
from tracekit.converters.timeline.services import ServiceRows, looked_up, with_values
from tracekit.converters.timeline.shapes import Colour, Counters, Shape, Slices
from tracekit.converters.timeline.tracks import Section
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import Abridgement, unselected

NOT_A_NUMBER = Problem(
    "counter_values_not_drawn", "warning", "{count} counter values are not finite and are not drawn"
)

_IP_LAYER = (
    *("src", "dst", "ip_proto", "ip_id", "src_port", "dst_port"),
    *("tcp_seq", "tcp_ack", "tcp_flags", "payload_len"),
)
_ARGUMENTS = (
    "frame",
    "connection",
    "direction",
    "len",
    *_IP_LAYER,
    *(f"inner_{name}" for name in _IP_LAYER),
)
_TCP_FLAGS = ("FIN", "SYN", "RST", "PSH", "ACK", "URG", "ECE", "CWR")

# The place of each interface among those of its source's group.
_Places = dict[tuple[int, str], int]


def draw(canvas: Canvas, services: ServiceRows) -> Iterator[Shape]:
    """A lone capture's packets go to their connections, and a trouble onto that row itself."""
    places: _Places = {}
    exchanges, throughput = _exchanges_by_frame(canvas), Throughput(canvas, services)
    columns = ["interface", "protocol", "cap_len", *_ARGUMENTS, *marks.COLUMNS]
    batches = canvas.by_source("packets", columns)
    for source, rows, names, is_trouble in ordered_map(_named, batches):
        own = np.full(len(rows), NONE)
        if services.is_lone_capture:
            own = services.rows_of(to_numpy(rows["connection"]))
            throughput.add(rows)
        track = np.empty(len(rows), np.int32)
        on_interface = partial(_packet_track, canvas, places, source)
        track[own < 0] = map_to_ids(on_interface, rows["interface"].filter(nullable(own < 0)))
        for chosen, detail in (
            ((own >= 0) & is_trouble, None),
            ((own >= 0) & ~is_trouble, "Packets"),
        ):
            track[chosen] = services.tracks(own[chosen], detail)
        cap_len = to_numpy(rows["cap_len"])
        arguments = {name: rows[name] for name in _ARGUMENTS}
        arguments["cap_len"] = nullable(
            cap_len, (cap_len != to_numpy(rows["len"])) & (cap_len >= 0)
        )
        arguments["exchange"] = null_if_negative(
            looked_up(exchanges[source], to_numpy(rows["frame"]))
        )
        if services.is_lone_capture and has_hops(canvas):
            arguments["interface"] = rows["interface"]
        colour = np.where(is_trouble, Colour.RED, Colour.MIST)
        yield Slices("packet", track, to_numpy(rows["ts"]), None, names, arguments, colour)
        yield from round_trips.draw(canvas, services, rows)
    # Between the windows of an abridged trace it would read 0. The overview has the true rates.
    if not isinstance(canvas.tables, Abridgement):
        yield from throughput.shapes()
    for source, rows in canvas.by_source("counters", ["track", "value"]):
        if len(rows := finite_counters(canvas, rows)):
            track = map_to_ids(partial(_counter_track, canvas, places, source), rows["track"])
            yield Counters(track, to_numpy(rows["ts"]), to_numpy(rows["value"]))


def _exchanges_by_frame(canvas: Canvas) -> dict[str, Array]:
    tables = canvas.tables
    found: dict[str, Array] = defaultdict(lambda: np.full(1, NONE, np.int32))
    if not tables.has_rows("journeys"):
        return found
    # A table that had to grow would take up to three times the room.
    sizes = {row["source"]: (row["records"] or 0) + 2 for row in unselected(tables).rows("sources")}
    of_journeys = np.full(sum(sizes[source] for source in canvas.packet_sources), NONE, np.int32)
    found |= {source: np.full(sizes[source], NONE, np.int32) for source in canvas.packet_sources}
    for batch in tables.batches("journeys", ["journey", "_exchange"]):
        of_journeys = with_values(of_journeys, *map(to_numpy, batch.columns))
    for batch in tables.batches("sightings", ["source", "frame", "journey"]):
        exchanges = looked_up(of_journeys, to_numpy(batch["journey"]))
        for (source,), rows in rows_by_group(batch, ["source"]):
            frames = to_numpy(batch["frame"])[rows]
            found[source] = with_values(found[source], frames, exchanges[rows])
    return found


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


def _named(packets: tuple[str, pa.RecordBatch]) -> tuple[str, pa.RecordBatch, pa.Array, Mask]:
    """Add the packets' names, and which of them are troubles. Any thread may run this."""
    source, rows = packets
    marked = marks.mark_names(rows)
    return source, rows, _names(rows, marked), is_in(marked, *marks.TROUBLES)


def _names(packets: pa.RecordBatch, marked: pa.Array) -> pa.Array:
    """Name packets like `TCP 10.0.0.1:40000 → 10.0.0.2:80 [SYN]`, by their innermost layer."""
    parts = ["src", "dst", "src_port", "dst_port", "tcp_flags"]
    src, dst, src_port, dst_port, flags = (_innermost(packets, part) for part in parts)
    columns = [marked, packets["protocol"], src, dst, src_port, dst_port, flags]
    numbers = (to_numpy(c.indices if c.type == TEXT else c) for c in columns)
    groups, firsts = distinct_by_hash(*numbers)
    # A scan has as many flows as packets, so even the distinct rows stay in columns.
    mark, protocol, src, dst, src_port, dst_port, flags = (
        column.take(nullable(firsts)) for column in columns
    )
    names = known_joined(
        joined(mark, ": "),
        map_to_text(lambda name: name or "packet", protocol),
        joined(" ", endpoints(src, src_port), " → ", endpoints(dst, dst_port)),
        map_to_text(_flag_names, flags),
    )
    return labels(groups, names)


def _innermost(packets: pa.RecordBatch, name: str) -> pa.Array:
    outer, inner = packets[name], packets[f"inner_{name}"]
    if packets["inner_src"].null_count == len(packets):
        return outer
    chosen = pc.if_else(packets["inner_src"].is_valid(), plain(inner), plain(outer))
    return as_text(chosen) if outer.type == TEXT else chosen


def _flag_names(flags: int | None) -> str:
    names = [name for bit, name in enumerate(_TCP_FLAGS) if (flags or 0) >> bit & 1]
    return f" [{', '.join(names)}]" if names else ""

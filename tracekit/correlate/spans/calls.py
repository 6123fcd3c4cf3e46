"""One call for each request, however many captures saw it, matched with the spans from files.

Most requests of a lone capture have nothing to be joined with. Only the others go through SQL.
"""

from collections.abc import Iterator
from hashlib import md5
from itertools import chain

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import (
    Array,
    Int64s,
    filtered,
    in_plain_text,
    is_valid,
    known_or,
    null_if_negative,
    nullable,
    small_batches,
    to_numpy,
    whole_groups,
    with_columns,
)
from tracekit.columns.groups import IdSet, find, hashed
from tracekit.columns.rows import NO_ROWS, NONE, changes, lookup
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import endpoints, hashed_text, in_hex
from tracekit.model.queries import by_partition
from tracekit.model.tables import Tables

_KEY = ("source", "frame", "identity")
_CARRIERS = ("exchange", "connection")
_REPAIRED = ("exchange", "ts", "dur", "_ends_in_repair")
# What each side of a call has of its own, from the capture that is nearest to it.
_SIGHTING = ("ts", "dur", "raw_ts", "source")
_KEPT = (
    *("protocol", "src", "dst", "src_port", "dst_port", "method", "target", "code", "parent_id"),
    *("application", "name", "error", "status"),
)
_READ = (*_KEY, *_SIGHTING, *_KEPT, "host", "trace_id", "span_id")
# A request has nothing to be joined with, may share a trace, or has an identity that recurs.
_ALONE, _IN_COMPANY, _RECURRING = range(3)

# An identity can recur, as a DNS id does. Then its sightings belong together only if they are
# much nearer in time than any two in one capture, other than the two sides of a NAT.
# The request takes longest where it is seen nearest the client, which holds on any clock.
_ACROSS_CAPTURES = """
with repeats as (
    select *, if(exchange = lag(exchange) over here and (src, dst) != lag((src, dst)) over here,
                 null, ts - lag(ts) over here) as gap
    from seen window here as (partition by protocol, identity, source order by ts, frame)
), marked as (
    select *, ts - lag(ts) over in_order >= min(gap) over (partition by protocol, identity) // 2
              as is_new
    from repeats window in_order as (partition by protocol, identity order by ts, source, frame)
), numbered as (
    select *, count_if(is_new is true) over in_order as occurrence,
           {'ts': ts, 'dur': dur, 'raw_ts': raw_ts, 'source': source} as sighting,
           (coalesce(dur, -1), -ts, source) as outward,
           (dur is not null, -coalesce(dur, 0), ts, source) as inward
    from marked window in_order as (partition by protocol, identity order by ts, source, frame)
)
select protocol, identity, min(exchange) as exchange,
       arg_min(connection, exchange) as connection,
       arg_max(sighting, outward) as client, arg_max(sighting, inward) as server,
       arg_max(columns(['src', 'src_port', 'method', 'code', 'error', 'status']), outward),
       arg_max(columns(['dst', 'dst_port']), inward),
       -- A snap length can cut these short in some captures.
       arg_max(columns(['name', 'application']), (target is not null, method is not null, name)),
       max(columns(['target', 'host', 'trace_id', 'span_id', 'parent_id']))
from numbered group by protocol, identity, occurrence
"""

# A server's span is a child of its client's, or in Zipkin may share its id.
_WITH_REPORTED = """
with by_id as (
    select trace_id, span_id,
           min(service) filter (kind is distinct from 'server' or not _shared) as client_service,
           min(service) filter (kind = 'server') as server_service,
           bool_or(not _shared or kind is distinct from 'server') as has_client,
           bool_or(kind = 'server') and bool_or(_shared or kind = 'client') as has_server
    from reported group by all
), by_parent as (
    select trace_id, parent_id, min(span_id) as span_id, min(service) as service
    from reported where kind = 'server' and not _shared group by all
)
select n.* replace (
    coalesce(if(i.has_server, i.span_id, p.span_id), n.server_id) as server_id,
    coalesce(i.client_service, n.client_service) as client_service,
    coalesce(if(i.has_server, i.server_service, p.service), n.server_service) as server_service,
    i.has_client is true as client_reported,
    i.has_server is true or p.span_id is not null as server_reported
)
from named n
left join by_id i on i.trace_id = n.trace_id and i.span_id = n.span_id
left join by_parent p on p.trace_id = n.trace_id and p.parent_id = n.span_id
"""

_REPORTED = "select trace_id, span_id, parent_id, service, kind, _shared from spans"

_WITH_CALLERS = """
select n.* replace (c.caller as caller), coalesce(c.root, n.exchange) as root
from named n left join called c using (exchange)
"""
# A request without a header joins the first trace that a header in its tree names, else its root's.
_IN_TREES = """
select * exclude (root) replace (if(has_header or root is null, trace_id,
    first(trace_id) over (partition by root order by not has_header, client_ts, span_id)
) as trace_id) from named
"""
_ORDER = "trace_id, client_ts, client_dur desc, src_port, client_source"


def calls_by_trace(tables: Tables, correlate: bool, has_files: bool) -> Iterator[pa.RecordBatch]:
    """Stream a row for each request: whole traces, each in time order.

    The files' spans are read to their end before the first batch comes.
    """
    is_reported = correlate and has_files
    trees = tables.batches("_calls", ["exchange", "root"]) if correlate else ()
    in_trees = IdSet(to_numpy(column) for batch in trees for column in batch.columns)
    seen = _Seen(tables, correlate, in_trees, is_reported)
    named = map(_named, chain(_merged(tables, seen), _alone(seen, _IN_COMPANY)))
    if calls := _as_reader(named):
        is_nested = correlate and tables.has_rows("_calls")
        yield from whole_groups(_in_traces(tables, calls, is_nested, is_reported), "trace_id")
    yield from map(_named, _alone(seen, _ALONE))


class _Seen:
    """The rows of `_requests`, with the exchange that each is if captures are correlated."""

    def __init__(self, tables: Tables, correlate: bool, in_trees: IdSet, has_files: bool) -> None:
        self._tables = tables
        batches = tables.batches("_requests", [*_KEY, "trace_id"])
        own = [(_keys(b), to_numpy(b["identity"]), is_valid(b["trace_id"])) for b in batches]
        keys, identities, has_header = map(np.concatenate, zip(*own, strict=True))
        carried = tables.batches("_request_exchanges", [*_KEY, *_CARRIERS]) if correlate else ()
        parts = [(_keys(rows), *(to_numpy(rows[name]) for name in _CARRIERS)) for rows in carried]
        known, *carriers = map(np.concatenate, zip((NO_ROWS,) * 3, *parts, strict=True))
        places = find(keys, known)
        self._carriers = [lookup(column, places) for column in carriers]
        exchanges = tables.batches("exchanges", _REPAIRED) if correlate else ()
        repaired = (filtered(rows, to_numpy(rows[-1], False)) for rows in exchanges)
        parts = [tuple(map(to_numpy, rows.columns[:-1])) for rows in repaired]
        ids, *times = map(np.concatenate, zip((NO_ROWS,) * 3, *parts, strict=True))
        places = find(self._carriers[0], ids)
        self._starts, self._durations = (lookup(column, places) for column in times)
        has_company = has_header | in_trees.contains(self._carriers[0]) | has_files
        self._sorts = np.where(has_company, np.int8(_IN_COMPANY), np.int8(_ALONE))
        if correlate:
            ordered = np.sort(identities)
            self._sorts[find(identities, ordered[~changes(ordered)]) != NONE] = _RECURRING

    def of_sort(self, sort: int) -> Iterator[pa.RecordBatch]:
        """Stream some rows. No batch is empty."""
        wanted, end = self._sorts == sort, 0
        for rows in self._tables.batches("_requests", _READ) if wanted.any() else ():
            own, end = slice(end, end + len(rows)), end + len(rows)
            for name, column in zip(_CARRIERS, self._carriers, strict=True):
                rows = rows.append_column(name, null_if_negative(column[own]))
            # A reply lasts until what was lost past the capture point is sent again.
            dur = to_numpy(rows["dur"])
            is_timed_here = (to_numpy(rows["ts"]) == self._starts[own]) & (dur != NONE)
            dur = np.where(is_timed_here, np.maximum(dur, self._durations[own]), dur)
            rows = with_columns(rows, dur=nullable(dur, is_valid(rows["dur"])))
            yield from small_batches([filtered(rows, wanted[own])])


def _keys(rows: pa.RecordBatch) -> Int64s:
    numbers = to_numpy(rows["frame"]), to_numpy(rows["identity"])
    return hashed(hashed_text(rows["source"]), *numbers).view(np.int64)


def _merged(tables: Tables, seen: _Seen) -> Iterator[pa.RecordBatch]:
    """Stream the calls whose identity was seen more than once."""
    if recurring := _as_reader(seen.of_sort(_RECURRING)):
        yield from by_partition(tables, _ACROSS_CAPTURES, "identity", seen=recurring)


def _alone(seen: _Seen, sort: int) -> Iterator[pa.RecordBatch]:
    """Stream some of the other calls, whose one sighting is of both sides."""
    for rows in seen.of_sort(sort):
        sighting = rows.select(_SIGHTING).to_struct_array()
        yield rows.append_column("client", sighting).append_column("server", sighting)


def _named(calls: pa.RecordBatch) -> pa.RecordBatch:
    """Ids that no header gave come from a hash, so that the same captures always give the same."""
    numbers = calls["identity"], calls["src_port"], calls["client"].field("raw_ts")
    rows = zip(*(to_numpy(column).tolist() for column in numbers), strict=True)
    digests = [md5(b"%d %d %d" % row, usedforsecurity=False).digest() for row in rows]
    hashes = np.frombuffer(b"".join(digests), np.uint8).reshape(len(calls), -1)
    nobody = nullable(np.zeros(len(calls), np.bool_))
    return pa.record_batch(
        {
            **{name: calls[name] for name in (*_KEPT, *_CARRIERS)},
            **{f"{s}_{n}": calls[s].field(n) for s in ("client", "server") for n in _SIGHTING},
            "trace_id": known_or(calls["trace_id"], _in_hex(hashes)),
            "has_header": calls["trace_id"].is_valid(),
            "caller": pa.nulls(len(calls), pa.int64()),
            "span_id": known_or(calls["span_id"], _in_hex(hashes[:, :8])),
            "server_id": _in_hex(hashes[:, 8:]),
            "client_service": calls["src"],
            "server_service": known_or(calls["host"], endpoints(calls["dst"], calls["dst_port"])),
            "client_reported": nobody,
            "server_reported": nobody,
        }
    )


def _in_hex(rows: Array) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(rows).ravel())
    return in_hex(pa.Array.from_buffers(pa.binary(rows.shape[1]), len(rows), [None, data]))


def _in_traces(
    tables: Tables, calls: pa.RecordBatchReader, is_nested: bool, is_reported: bool
) -> pa.RecordBatchReader:
    if is_nested:
        called = tables.sql_batches("select exchange, caller, root from _calls")
        calls = by_partition(tables, _WITH_CALLERS, "exchange", named=calls, called=called)
        calls = by_partition(tables, _IN_TREES, "root", named=calls)
    if is_reported:
        reported = tables.sql_batches(_REPORTED)
        return by_partition(
            tables, _WITH_REPORTED, "trace_id", _ORDER, named=calls, reported=reported
        )
    return tables.sql_batches(
        f"from named order by {_ORDER}", named=SpooledRows(calls.schema, calls)
    )


def _as_reader(batches: Iterator[pa.RecordBatch]) -> pa.RecordBatchReader | None:
    """Return plain text, or None if there are no rows, and so no need to load DuckDB."""
    batches = map(in_plain_text, batches)
    if (first := next(batches, None)) is None:
        return None
    return pa.RecordBatchReader.from_batches(first.schema, chain([first], batches))

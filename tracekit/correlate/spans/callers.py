"""Which request a service was handling when it made another. Most headers do not say."""

from collections import deque
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import is_valid, known_or, nullable, plain, to_numpy
from tracekit.columns.groups import find, hashed
from tracekit.columns.rows import NONE, run_numbers

# Budget: only the latest of a trace's unfinished requests are considered.
_MOST_CANDIDATES = 256


class _Call(NamedTuple):
    row: int
    trace_id: str
    span_id: str
    parent_id: str | None
    src: str
    dst: str
    dst_port: int
    client_ts: int
    client_dur: int | None
    server_ts: int
    server_dur: int | None
    server_reported: bool

    def is_served_until(self, time: int) -> bool:
        return self.server_dur is None or time <= self.server_ts + self.server_dur


def with_callers(calls: pa.RecordBatch) -> dict[str, pa.Array]:
    """Make each call a child of its caller's server span. `calls` holds whole traces, in order."""
    traces = plain(calls["trace_id"])
    same = to_numpy(pc.equal(traces[1:], traces[:-1]))
    in_company = np.append(same, False) | np.append(False, same)
    rows = np.flatnonzero(in_company & to_numpy(calls["has_header"]))
    columns = (calls[name].take(rows).to_pylist() for name in _Call._fields[1:])
    callers, inferred = np.full(len(calls), -1), np.zeros(len(calls), np.bool_)
    for _, trace in groupby(map(_Call, rows.tolist(), *columns), attrgetter("trace_id")):
        for call, caller in _pairs(trace):
            callers[call.row], inferred[call.row] = caller.row, call.parent_id != caller.span_id
    # `_calls` also knows threads and other traces' requests, so only a header overrules it.
    numbers, tied = run_numbers(np.append(True, ~same)), to_numpy(calls["caller"])
    found = find(hashed(numbers, tied), hashed(numbers, to_numpy(calls["exchange"])))
    is_tied = (tied != NONE) & (found != NONE) & (inferred | ~is_valid(calls["parent_id"]))
    callers[is_tied], inferred[is_tied] = found[is_tied], True
    chosen = nullable(callers, callers >= 0)
    renamed = nullable(callers, (callers >= 0) & ~to_numpy(calls["client_reported"]))
    service = known_or(calls["server_service"].take(renamed), calls["client_service"])
    return dict(zip(calls.schema.names, calls.columns, strict=True)) | {
        "parent_id": known_or(calls["server_id"].take(chosen), calls["parent_id"]),
        "client_service": service,
        "parent_inferred": nullable(inferred & ~to_numpy(calls["client_reported"])),
    }


def _pairs(trace: Iterable[_Call]) -> Iterable[tuple[_Call, _Call]]:
    by_id: dict[str | None, _Call] = {}
    unfinished: deque[_Call] = deque(maxlen=_MOST_CANDIDATES)
    for call in trace:
        while unfinished and not unfinished[-1].is_served_until(call.client_ts):
            unfinished.pop()
        # In B3, the parent that a header states is the id of the request being handled.
        caller = by_id.get(call.parent_id) or _innermost(call, unfinished)
        if caller:
            yield call, caller
        by_id[call.span_id] = call
        unfinished.append(call)


def _innermost(call: _Call, candidates: deque[_Call]) -> _Call | None:
    """Prefer a server at the address that the call came from; NAT can leave none."""
    end = call.client_ts + (call.client_dur or 0)
    elsewhere = None
    for other in reversed(candidates):
        encloses = other.server_ts <= call.client_ts and other.is_served_until(end)
        # Two calls to one server are siblings, and a span file may hold the stated parent.
        is_sibling = (other.dst, other.dst_port) == (call.dst, call.dst_port)
        if encloses and not is_sibling and not (call.parent_id and other.server_reported):
            if other.dst == call.src:
                return other
            if other.src != call.src:
                elsewhere = elsewhere or other
    return elsewhere

"""Finding each span's parent, although ids are not unique."""

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Int64s, to_numpy

# Of the many spans that may have one id, only those that start nearest a child are considered.
_NEAREST = 4


class _Span(NamedTuple):
    row: int
    ts: int | None
    dur: int | None
    service: str | None
    kind: str | None


def parent_rows(spans: pa.RecordBatch) -> Int64s:
    """Return the row of each span's parent, or -1. `spans` holds whole traces, as plain text.

    A server's span that shares its id with a client's, as in Zipkin, is that one's child. Ids
    can form a cycle, so walk down from the roots and never up without a limit.
    """
    keys, wanted = (
        pc.binary_join_element_wise(spans["trace_id"], spans[name], "")
        for name in ("span_id", "parent_id")
    )
    # The first row with an id stands for all that have it.
    own, parents = (to_numpy(pc.index_in(each, keys)).astype(np.int64) for each in (keys, wanted))
    is_shared = np.append(np.bincount(own, minlength=len(own)) > 1, False)
    rows = np.flatnonzero(is_shared[own] | is_shared[parents])
    columns = (spans[name].take(rows).to_pylist() for name in _Span._fields[1:])
    involved = sorted(map(_Span, rows.tolist(), *columns), key=_start)
    holders, clients = defaultdict(list), defaultdict(list)
    for span in involved:
        holders[own[span.row]].append(span)
        if span.kind == "client":
            clients[own[span.row]].append(span)
    for span in involved:
        if span.kind == "server" and own[span.row] in clients:
            parents[span.row] = _likeliest(span, clients[own[span.row]])
        elif is_shared[parents[span.row]]:
            parents[span.row] = _likeliest(span, holders[parents[span.row]])
    parents[parents == np.arange(len(parents))] = -1
    return parents


def _start(span: _Span) -> int:
    return -1 if span.ts is None else span.ts


def _likeliest(child: _Span, candidates: list[_Span]) -> int:
    def fit(parent: _Span) -> tuple[bool | int, ...]:
        lead = _start(child) - _start(parent)
        return (
            parent is not child,
            parent.service == child.service,
            parent.dur is not None,
            0 <= lead <= (parent.dur or 0),
            parent.kind == "server",
            -abs(lead),
        )

    after = bisect_right(candidates, _start(child), key=_start)
    return max(candidates[max(after - _NEAREST, 0) : after + _NEAREST], key=fit).row

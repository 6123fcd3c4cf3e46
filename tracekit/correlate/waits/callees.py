"""Replace the time that a server waited for a call with that call's own waits.

So the waits of a request to a proxy name the root cause, however many services lie between. Only
what a callee spent on its own work, or on what no capture shows, stays `backend`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import running_max
from tracekit.columns.arrow import Int64s, to_numpy
from tracekit.columns.intervals import ALWAYS, Stretches, Timeline
from tracekit.columns.rows import NEVER, NO_ROWS, NONE, Fields, changes, take
from tracekit.correlate.scheduling import Blocks, Intervals
from tracekit.correlate.waits.parts import REASON, join_waits
from tracekit.model.catalog.waits import KINDS

# What is not replaced: whose time it is.
_OWN = ("ts", "end", "exchange", "journey", "hop")
# No real chain of services is deeper.
_DEEPEST = 16
# Replacing copies the waits several times, so it takes about so many at once.
_PIECE_WAITS = 1 << 17


@dataclass(frozen=True)
class CallRows(Intervals):
    exchange: Int64s
    caller: Int64s
    callee: Int64s
    is_inferred: Int64s
    is_stall: Int64s


def critical_calls(calls: CallRows) -> Timeline:
    """Index calls by their caller. Of those in flight together, it waits for the last to end."""
    order = np.lexsort((-calls.end, calls.caller))
    callers = calls.caller[order]
    earliest = -running_max(callers, -calls.start[order])
    ends = calls.end.copy()
    ends[order] = np.minimum(ends[order], np.where(changes(callers), NEVER, np.roll(earliest, 1)))
    return Timeline(calls.caller, calls.start, ends)


def with_callees(batches: Iterable[Fields]) -> Iterator[Fields]:
    """Take all waits first, since a call can be in another batch than its caller."""
    blocks = Blocks()
    for waits in batches:
        blocks.add(pa.record_batch(waits), waits["ts"], waits["end"])
    for batch in blocks.during(ALWAYS):
        for waits in _pieces(_fields(batch)):
            if not (is_open := waits.get("_call", NO_ROWS) != NONE).any():
                yield waits
                continue
            stretches = Stretches(waits["ts"][is_open], waits["end"][is_open])
            near = map(_fields, blocks.during(stretches))
            pool = [take(rows, stretches.touch(rows["ts"], rows["end"])) for rows in near]
            yield _replaced(waits, join_waits(pool))


def _pieces(waits: Fields) -> Iterator[Fields]:
    """Cut between hops, so that neighbours can still be joined."""
    firsts = np.flatnonzero(changes(waits["hop"]))
    cuts = firsts[changes(firsts // _PIECE_WAITS)].tolist()
    for start, end in pairwise([*cuts, len(waits["ts"])]):
        yield {name: column[start:end] for name, column in waits.items()}


def _fields(batch: pa.RecordBatch) -> Fields:
    return {name: to_numpy(batch[name]) for name in batch.schema.names}


def _replaced(waits: Fields, pool: Fields) -> Fields:
    by_exchange = Timeline(pool["exchange"], pool["ts"], pool["end"])
    is_own_time = np.array([kind.cause in ("server", "unknown") for kind in KINDS.values()])
    waits = waits | {"order": np.arange(len(waits["ts"]))}
    done, is_open = [], waits["_call"] != NONE
    for _ in range(_DEEPEST):
        done.append(take(waits, ~is_open))
        waits = take(waits, is_open)
        if not is_open.any():
            break
        pieces = by_exchange.cut(waits["_call"], waits["ts"], waits["end"])
        outer = take(waits, pieces.whole) | {"ts": pieces.start, "end": pieces.end}
        is_found = pieces.row != NONE
        done.append(take(outer, ~is_found))
        outer, inner = take(outer, is_found), take(pool, pieces.row[is_found])
        is_open, stays = inner["_call"] != NONE, is_own_time[inner["kind"]]
        waits = inner | {name: outer[name] for name in (*_OWN, "order")}
        waits["_call"] = np.where(is_open, inner["_call"], outer["_call"])
        for name in ("kind", "_holder"):
            waits[name] = np.where(stays, outer[name], inner[name])
        # That a call's caller was inferred, or that it is a backlog, holds for all of its waits.
        is_marked = np.isin(outer["reason"], (REASON["inferred"], REASON["backlog"]))
        waits["reason"] = np.where(stays | is_marked, outer["reason"], inner["reason"])
    waits = join_waits([*done, waits])
    order = np.lexsort((waits["ts"], waits.pop("order")))
    return take(waits, order)

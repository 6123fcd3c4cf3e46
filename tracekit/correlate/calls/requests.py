"""Exchanges as columns of numbers, with the threads that sent, read and answered them."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, Mask, filtered, is_in, is_valid, to_numpy
from tracekit.columns.groups import distinct_by_hash, find
from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NO_ROWS, NONE, Rows, in_time_order, lookup
from tracekit.columns.strings import Names, map_to_ids
from tracekit.correlate.scheduling import StateIndex, spans_of
from tracekit.model.tables import Tables

# A server keeps a request on one thread if its reader also replies this often. A pool of threads
# or an event loop always does. Go did for 16% of requests in the lab's recordings.
_SAME_THREAD_SHARE = 0.9


@dataclass(frozen=True)
class Requests(Rows):
    """In time order. One that was not answered ends as it starts."""

    exchange: Int64s
    start: Int64s
    end: Int64s
    is_answered: Mask
    client: Int64s
    server: Int64s
    port: Int64s


@dataclass(frozen=True)
class Threads(Rows):
    """For each request. Threads are keys of a machine and a tid, and `read` is a time."""

    sender: Int64s
    reader: Int64s
    read: Int64s
    replier: Int64s


def read_requests(tables: Tables, addresses: Names, needs_all: bool) -> Requests:
    """Unless it `needs_all`, keep only the exchanges of addresses that both serve and call."""
    ends: list[set[int]] = [set(), set()]
    for batch in () if needs_all else tables.batches("exchanges", ["src", "dst"]):
        for seen, column in zip(ends, batch.columns, strict=True):
            seen.update(np.flatnonzero(np.bincount(addresses.encode(column) + 1)) - 1)
    both = list(ends[0] & ends[1])
    parts = [Requests(NO_ROWS, NO_ROWS, NO_ROWS, np.zeros(0, np.bool_), NO_ROWS, NO_ROWS, NO_ROWS)]
    columns = ["exchange", "ts", "dur", "src", "dst", "dst_port"]
    for batch in tables.batches("exchanges", columns) if both or needs_all else ():
        src, dst = (addresses.encode(batch[name]).astype(np.int64) for name in ("src", "dst"))
        ids, ports = to_numpy(batch["exchange"]), to_numpy(batch["dst_port"]).astype(np.int64)
        rows = Requests(ids, *spans_of(batch), is_valid(batch["dur"]), src, dst, ports)
        parts.append(rows[needs_all | np.isin(src, both) | np.isin(dst, both)])
    requests = Requests.joined(parts)
    return requests[in_time_order(requests.start)]


def read_threads(index: StateIndex, requests: Requests) -> Threads:
    """Take the threads from the tracepoints at the ends of each request's hops."""
    found = Threads(*np.full((4, len(requests)), NONE))
    tables, by_id = index.tables, np.argsort(requests.exchange)
    sockets = [row["point"] for row in tables.rows("points") if row["layer"] == "socket"]
    ends = [f"_{end}_{name}" for end in ("from", "to") for name in ("machine", "tid")]
    for batch in tables.batches("hops", ["exchange", "hop", "ts", "kind", "from_point", *ends]):
        hops = filtered(batch, is_valid(batch["exchange"]))
        rows = by_id[np.searchsorted(requests.exchange, to_numpy(hops["exchange"]), sorter=by_id)]
        first, last = (
            # The idle task sends for others, when a timer or an acknowledgement releases data.
            key_of(
                map_to_ids(index.topology.number, hops[f"_{end}_machine"]),
                np.where(tids, tids, NONE),
            )
            for end in ("from", "to")
            for tids in [to_numpy(hops[f"_{end}_tid"])]
        )
        opens, is_turn = to_numpy(hops["hop"]) == 0, is_in(hops["kind"], "turn")
        is_read = is_turn & is_in(hops["from_point"], *sockets)
        found.sender[rows[opens]] = first[opens]
        found.replier[rows[is_turn]] = last[is_turn]
        found.reader[rows[is_read]] = first[is_read]
        found.read[rows[is_read]] = to_numpy(hops["ts"])[is_read]
    return found


def keeps_one_thread(servers: Int64s, readers: Int64s, repliers: Int64s) -> Mask:
    """Tell for each request whether its server, as a rule, replies in the thread that read."""
    groups, _ = distinct_by_hash(servers)
    known = (readers >= 0) & (repliers >= 0)
    same, seen = (np.bincount(groups, chosen) for chosen in (known & (readers == repliers), known))
    keeps: Mask = (same >= _SAME_THREAD_SHARE * seen)[groups]
    return keeps


def processes(index: StateIndex, threads: Int64s) -> tuple[Int64s, Int64s]:
    """Return each thread's process as a key, and its name as a code in `index.names`."""
    known = index.tables.table("_threads", ["machine", "pid", "tid", "comm"]).combine_chunks()
    if not len(known):
        return np.full(len(threads), NONE), np.full(len(threads), NONE)
    (batch,) = known.to_batches()
    machines = map_to_ids(index.topology.number, batch["machine"])
    rows = find(threads, key_of(machines, to_numpy(batch["tid"])))
    keys = key_of(machines, to_numpy(batch["pid"]))
    return lookup(keys, rows), lookup(index.names.encode(batch["comm"]), rows)

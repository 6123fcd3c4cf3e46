"""What payloads said of each connection: its protocol, its server's name, and its lookup."""

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import order_by, running_max
from tracekit.columns.arrow import (
    Array,
    Int64s,
    Mask,
    codes_and_names,
    contiguous,
    filtered,
    is_in,
    labels,
    null_if_negative,
    to_numpy,
)
from tracekit.columns.groups import distinct_by_hash, hashed
from tracekit.columns.intervals import MILLISECOND, SECOND, History
from tracekit.columns.rows import NEVER, NO_ROWS, NONE, changes, lookup, run_numbers, unique
from tracekit.columns.strings import Names
from tracekit.correlate.identity import endpoint
from tracekit.model.reading import Values
from tracekit.model.tables import Tables

# A client connects as soon as it has its answer. Later, the lookup was a prefetch or is cached.
_PROMPT_NS = 200 * MILLISECOND
# A resolver library waits 5 s for an answer, twice.
_LONGEST_TRY_NS = 10 * SECOND
# A query that follows an answer this closely goes on with the same lookup, as AAAA does after A.
_NEXT_QUERY_NS = 2 * MILLISECOND


class Naming:
    """Describes the connections of one source. Ids count from `first_id`."""

    def __init__(self, tables: Tables, source: str, addresses: Names, first_id: int) -> None:
        columns = ["frame", "dst", "dst_port", "application", "server_name"]
        columns += ["raw_hello", "raw_secured", "lost_frame"]
        self._parsed = parsed = tables.table("_conversations", columns, source).combine_chunks()
        servers = endpoint(addresses.encode(parsed["dst"]), to_numpy(parsed["dst_port"]))
        self.servers = unique(servers)
        self._resolvers = unique(servers[is_in(parsed["application"], "DNS")])
        self._by_frame = np.argsort(to_numpy(parsed["frame"]), kind="stable")
        self._frames = to_numpy(parsed["frame"])[self._by_frame]
        self._lookups = _Lookups(tables, source, addresses)
        self._first_id = first_id
        # For each connection: its row of `_conversations`, its answer, and its lookup's duration
        # and first query.
        self._known = np.full((4, 0), NONE)

    def add(self, opened: Array, frames: Int64s, ids: Int64s) -> None:
        """Take a batch: the tracker's rows that it `opened`, and each of its frames' connection."""
        own = np.flatnonzero(opened["id"] != NONE)
        new = opened["id"][own] - self._first_id
        if (missing := int(new.max(initial=NONE)) + 1 - self._known.shape[1]) > 0:
            room = max(missing, self._known.shape[1])
            self._known = np.pad(self._known, ((0, 0), (0, room)), constant_values=NONE)
        clients, servers = opened["client"]["address"][own], opened["server"]["address"][own]
        # A query is part of a lookup, even if its resolver has the address that was looked up.
        servers[np.isin(endpoint(servers, opened["server"]["port"][own]), self._resolvers)] = NONE
        self._known[1:, new] = self._lookups.before(clients, servers, opened["first_ts"][own])
        inside = slice(*np.searchsorted(self._frames, [frames[0], frames[-1] + 1]))
        connections = ids[np.searchsorted(frames, self._frames[inside])]
        found = connections != NONE
        self._known[0, connections[found] - self._first_id] = self._by_frame[inside][found]

    def describe(self, ids: Int64s, is_quic: Mask) -> dict[str, Values]:
        rows, answers, dns_dur, query = self._known[:, ids - self._first_id]
        parsed = self._parsed.take(null_if_negative(rows))
        applications, names = codes_and_names(parsed["application"])
        hello, secured = to_numpy(parsed["raw_hello"]), to_numpy(parsed["raw_secured"])
        resolved = self._lookups.answers.take(null_if_negative(answers))
        stated, texts = contiguous(parsed["server_name"]), Names()
        server = np.where(
            stated.is_valid(), texts.encode(stated), texts.encode(contiguous(resolved["name"]))
        )
        turns_from = np.where(rows == NONE, 0, to_numpy(parsed["lost_frame"], NEVER))
        return {
            "application": labels(np.where(is_quic, len(names), applications), [*names, "QUIC"]),
            "server_name": texts.column(server),
            "tls_dur": null_if_negative(
                np.where(np.minimum(hello, secured) < 0, NONE, secured - hello)
            ),
            "dns_dur": null_if_negative(dns_dur),
            "_resolver": self._lookups.resolvers.take(null_if_negative(query)),
            "_turns_from": np.where(is_quic, NEVER, turns_from),
        }


class _Lookups:
    """A lookup is a client's queries for one name that overlap or follow at once, retries too."""

    def __init__(self, tables: Tables, source: str, addresses: Names) -> None:
        columns = ["ts", "dur", "src", "name", "address"]
        self.answers = answers = tables.table("_dns_answers", columns, source).combine_chunks()
        # The one that each query was sent to.
        self.resolvers = pa.chunked_array([], tables.schema("_requests").field("dst").type)
        if not len(answers):
            return
        names, clients = Names(), addresses.encode(answers["src"])
        given = _key(clients, addresses.encode(answers["address"]))
        ends = to_numpy(answers["ts"]) + to_numpy(answers["dur"])
        self._latest_answer = History(given, ends, np.arange(len(answers)))
        self._topic = _key(clients, names.encode(answers["name"]))

        schema = tables.schema("_requests")
        columns = ["ts", "dur", "src", "src_port", "dst", "target", "method", "protocol"]
        columns += ["identity"]
        batches = tables.batches("_requests", columns, source)
        queries = pa.Table.from_batches(
            (filtered(batch, is_in(batch["protocol"], "DNS")) for batch in batches),
            pa.schema(map(schema.field, columns)),
        ).combine_chunks()
        topics = _key(addresses.encode(queries["src"]), names.encode(queries["target"]))
        starts, durations = to_numpy(queries["ts"]), to_numpy(queries["dur"])
        tries = _next_of_kind(hashed(topics, codes_and_names(queries["method"])[0]), starts)
        ends = np.where(
            durations == NONE, np.minimum(tries, starts + _LONGEST_TRY_NS), starts + durations
        )
        # A query that comes again with the same port and id had an answer that never arrived.
        same = hashed(topics, to_numpy(queries["src_port"]), to_numpy(queries["identity"]))
        repeats = _next_of_kind(same, starts)
        ends = np.where(repeats <= starts + _LONGEST_TRY_NS, np.maximum(ends, repeats), ends)
        order = np.lexsort((starts, topics))
        topics, self._starts = topics[order], starts[order]
        self.resolvers = queries["dst"].take(order)
        self._reach = running_max(topics, ends[order])
        is_first = changes(topics)
        is_first[1:] |= self._starts[1:] > self._reach[:-1] + _NEXT_QUERY_NS
        self._first_query = np.flatnonzero(is_first)[run_numbers(is_first)]
        self._latest_query = History(topics, self._starts, np.arange(len(order)))
        # By a lookup's first query: the first of its queries that no connection has followed yet.
        self._unspent = np.arange(len(order))

    def before(self, clients: Int64s, servers: Int64s, times: Int64s) -> tuple[Int64s, ...]:
        """Return the answer that gave each server's address, the wait for it, and its first query.

        If that query's resolver is down, it is to blame, and not the next one, which answered.
        """
        durations, queries = np.full((2, len(times)), NONE)
        if not len(self.answers):
            return durations, durations, queries
        answers = self._latest_answer.at(_key(clients, servers), times)
        last = self._latest_query.at(lookup(self._topic, answers), times)
        rows = np.flatnonzero((last != NONE) & (times <= self._reach[last] + _PROMPT_NS))
        rows = rows[np.argsort(last[rows], kind="stable")]
        last, lookups = last[rows], self._first_query[last[rows]]
        # A query's wait is charged to the first connection after it only.
        first = np.where(changes(lookups), self._unspent[lookups], np.roll(last, 1) + 1)
        self._unspent[lookups] = last + 1
        own = first <= last
        ends = np.minimum(self._reach[last[own]], times[rows[own]])
        durations[rows[own]] = ends - self._starts[first[own]]
        queries[rows[own]] = first[own]
        return answers, durations, queries


def _key(one: Array, other: Array) -> Int64s:
    keys: Int64s = one.astype(np.int64) << 32 | other.astype(np.uint32)
    return keys


def _next_of_kind(keys: Array, times: Int64s) -> Int64s:
    """Return the time of each row's next with the same key, or `NEVER`."""
    by_time = np.argsort(times, kind="stable") if len(times) else NO_ROWS
    order = by_time[order_by(distinct_by_hash(keys[by_time])[0])]
    following = np.empty(len(times), np.int64)
    following[order] = np.where(np.roll(changes(keys[order]), -1), NEVER, np.roll(times[order], -1))
    return following

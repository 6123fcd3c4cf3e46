"""What clients lost outside their answered exchanges, as to lookups, handshakes and failures."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.services import Services
from tracekit.columns.arrow import Int64s, Mask, filtered, is_in, is_valid, nullable, to_numpy
from tracekit.columns.groups import IdSet, find, hashed, rows_by_key
from tracekit.columns.intervals import MILLISECOND, SECOND, History, key_of
from tracekit.columns.rows import NEVER, NO_ROWS, NONE, Rows, lookup
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import Names
from tracekit.model.tables import Tables

CONNECTION_COLUMNS = (
    *("connection", "ts", "dur", "protocol", "src", "src_port", "dst", "dst_port", "application"),
    *("server_name", "dns_dur", "connect_dur", "tls_dur", "outcome", "source"),
    *("_server_rtt_ns", "_client_rtt_ns", "_ended_ts", "_ended_by_client", "_resolver"),
    *("_turns_from", "_server_ack_ns", "_client_pause_ns", "_loss_ts", "_replied_ts"),
    *("zero_windows", "_undelivered_ns", "_cut_short_ns", "_is_stuck", "_is_unheard"),
    *("server_bytes", "_is_syn_repeated"),
)

# People notice a delay from about here on.
NOTICEABLE_NS = 100 * MILLISECOND
# TCP first repeats a SYN after this long. Until then, silence may be only the capture's end.
_PATIENCE_NS = SECOND
# A client that tries again later than this was not backing off, and had given up.
_LONGEST_BACK_OFF_NS = 5 * SECOND
# Servers give up on a request after this long at the earliest.
_SHORTEST_TIMEOUT_NS = 5 * SECOND
# A router reports a host as unreachable after three tries of ARP.
_LATEST_REJECTION_NS = 5 * SECOND
_TLS_ALERT_BYTES = 7
# TLS 1.2 shakes hands in two round trips, and a resolver may have to ask three other servers.
_TLS_ROUND_TRIPS, _DNS_ROUND_TRIPS = 2, 3

# Each kind of setback, and its cause.
SETBACKS = {
    "lookup": "dns",
    "syn_repeated": "connect",
    "syn_late": "connect",
    "syn_unanswered": "connect",
    "tls_slow": "server",
    "tls_lossy": "loss",
    "tls_refused": "reset",
    "tls_unanswered": "no_reply",
    "tls_stuck": "loss",
    "undelivered": "network",
    "syn_rejected": "reset",
    "refused": "reset",
    "cut_short": "reset",
    "reset": "reset",
    "closed": "no_reply",
    "unanswered": "no_reply",
    "unheard": "no_reply",
    "rejected": "reset",
    "dropped": "loss",
    "stuck": "loss",
}
FAILED_REQUESTS = ("reset", "closed", "unanswered", "unheard", "rejected", "dropped", "stuck")
FAILURES = (
    *FAILED_REQUESTS,
    *("refused", "syn_rejected", "syn_unanswered", "cut_short"),
    *("tls_refused", "tls_unanswered", "tls_stuck"),
)
_KIND = {name: code for code, name in enumerate(SETBACKS)}


@dataclass(frozen=True)
class Setback:
    """All of one kind at one service. `exchange` and `connection` are those of the longest."""

    kind: str
    count: int
    total: int
    longest: int
    exchange: int | None
    connection: int | None
    culprit: str | None

    @property
    def cause(self) -> str:
        return SETBACKS[self.kind]


@dataclass
class Setup:
    """What one service's connections took to open, in all, as their clients saw it."""

    round_trips: int = 0
    lookups: int = 0


@dataclass
class Setbacks:
    """By the number of a service. `left_out` counts unanswered requests that are no failures."""

    found: dict[int, list[Setback]] = field(default_factory=lambda: defaultdict(list))
    setups: dict[int, Setup] = field(default_factory=lambda: defaultdict(Setup))
    left_out: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


@dataclass(frozen=True)
class _Cases(Rows):
    """`culprit` numbers a text, and `client` an address."""

    service: Int64s
    kind: Int64s
    ts: Int64s
    dur: Int64s
    exchange: Int64s
    connection: Int64s
    client: Int64s
    culprit: Int64s


class _Captures:
    """What the captures say beyond any one connection."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self._addresses = tables, Names()
        self._ends = {row["source"]: row["_last_ts"] or 0 for row in tables.rows("sources")}

    def ends(self, connections: pa.RecordBatch) -> Int64s:
        last = np.array([*self._ends.values(), max(self._ends.values())])
        found: Int64s = last[Names(self._ends).encode(connections["source"])]
        return found

    def rejected(self, rows: pa.RecordBatch, candidates: Mask) -> Mask:
        """Tell which of some connections or requests an ICMP error answered."""
        if not candidates.any():
            return candidates
        ts, ports = to_numpy(rows["ts"]), to_numpy(rows["src_port"])
        keys = key_of(self._addresses.encode(rows["src"]), ports)
        found: Mask = candidates & (self._rejections.at(keys, ts + _LATEST_REJECTION_NS) >= ts)
        return found

    @cached_property
    def _rejections(self) -> History:
        keys, times = [NO_ROWS], [NO_ROWS]
        for batch in self.tables.batches("packets", ["_rejected_port", "ts", "dst", "inner_dst"]):
            if len(rows := filtered(batch, is_valid(batch[0]))):
                outer, inner = (self._addresses.encode(rows[n]) for n in ("dst", "inner_dst"))
                keys.append(key_of(np.where(inner == NONE, outer, inner), to_numpy(rows[0])))
                times.append(to_numpy(rows["ts"]))
        return History(np.concatenate(keys), np.concatenate(times), np.concatenate(times))


def find_setbacks(
    services: Services, exchanges: SpooledRows, connections: SpooledRows, tables: Tables
) -> Setbacks:
    """`connections` are TCP's: those of the exchanges, and those that carried none."""
    found, texts, captures = Setbacks(), Names(), _Captures(tables)
    parts = [_Cases(*[NO_ROWS] * 8)]
    parts += _of_requests(services, exchanges, connections, captures, found, texts)
    failed = IdSet(part.connection for part in parts)
    used = IdSet(to_numpy(batch["connection"]) for batch in exchanges)
    for batch in connections:
        is_used, has_failed = (
            ids.contains(to_numpy(batch["connection"])) for ids in (used, failed)
        )
        _add_setups(batch, services, found, is_used)
        for kind, dur, chosen in chain(
            _delays(batch), _failures(batch, captures, is_used, has_failed)
        ):
            if chosen.any():
                parts.append(_of_connections(batch, services, texts, kind, dur, chosen))
    cases = _with_back_off(_Cases.joined(parts), services, exchanges, connections)
    kinds = list(SETBACKS)
    for key, rows in rows_by_key(cases.service * len(kinds) + cases.kind):
        own = cases[rows]
        worst = int(own.dur.argmax())
        ids = (int(column[worst]) for column in (own.exchange, own.connection, own.culprit))
        exchange, connection, culprit = (None if each == NONE else each for each in ids)
        totals = len(own), int(own.dur.sum()), int(own.dur[worst])
        named = None if culprit is None else texts[culprit]
        setback = Setback(kinds[key % len(kinds)], *totals, exchange, connection, named)
        found.found[key // len(kinds)].append(setback)
    return found


def _add_setups(batch: pa.RecordBatch, services: Services, found: Setbacks, is_used: Mask) -> None:
    """A connection that was opened in advance, and never used, held nobody up."""
    dns, connect, tls = (to_numpy(batch[f"{name}_dur"], 0) for name in ("dns", "connect", "tls"))
    to_client = to_numpy(batch["_client_rtt_ns"], 0)
    rtt = to_numpy(batch["_server_rtt_ns"], 0) + to_client
    # A handshake's first half, from the client to the capture point, is not in its duration.
    in_tls = np.minimum(tls + to_client * (tls > 0), _TLS_ROUND_TRIPS * rtt)
    round_trips = (np.minimum(connect, rtt) + in_tls) * is_used
    for number, rows in rows_by_key(services.numbers(batch)):
        found.setups[number].round_trips += int(round_trips[rows].sum())
        found.setups[number].lookups += int(dns[rows].sum())


def _delays(batch: pa.RecordBatch) -> Iterator[tuple[str, Int64s, Mask]]:
    """Yield kinds of setback, each with its time on every connection, and which had it."""
    dns, connect, tls = (to_numpy(batch[f"{name}_dur"], 0) for name in ("dns", "connect", "tls"))
    rtt = to_numpy(batch["_server_rtt_ns"], 0) + to_numpy(batch["_client_rtt_ns"], 0)
    yield "lookup", dns, dns > np.maximum(_DNS_ROUND_TRIPS * rtt, NOTICEABLE_NS)

    bar, late = np.maximum(rtt, NOTICEABLE_NS), connect - rtt
    is_repeated = to_numpy(batch["_is_syn_repeated"], 0)
    yield "syn_repeated", late, (late > bar) & is_repeated
    yield "syn_late", late, (late > bar) & ~is_repeated

    late = np.where(rtt > 0, tls - _TLS_ROUND_TRIPS * rtt, 0)
    is_lossy = to_numpy(batch["_loss_ts"], NEVER) <= to_numpy(batch["ts"]) + connect + tls + rtt
    yield "tls_lossy", late, (late > bar) & is_lossy
    # The client checks the certificate before its second turn.
    late = late - to_numpy(batch["_client_pause_ns"], 0)
    yield "tls_slow", late, (late > bar) & ~is_lossy

    undelivered = to_numpy(batch["_undelivered_ns"], 0)
    yield "undelivered", undelivered, undelivered > 0


def _failures(
    batch: pa.RecordBatch, captures: _Captures, is_used: Mask, has_failed: Mask
) -> Iterator[tuple[str, Int64s, Mask]]:
    """Likewise. A connection that `has_failed` in a request is counted there."""
    ts, lasted, ends = to_numpy(batch["ts"]), to_numpy(batch["dur"]), captures.ends(batch)
    yield "refused", lasted, is_in(batch["outcome"], "refused")
    is_unanswered = is_in(batch["outcome"], "unanswered")
    is_rejected = captures.rejected(batch, is_unanswered)
    yield "syn_rejected", lasted, is_rejected
    is_overdue = to_numpy(batch["_is_syn_repeated"], 0) | (ends - ts > _PATIENCE_NS)
    is_unanswered &= is_overdue & ~is_rejected
    yield "syn_unanswered", np.maximum(lasted, _PATIENCE_NS), is_unanswered

    cut_short = to_numpy(batch["_cut_short_ns"])
    yield "cut_short", cut_short, (cut_short != NONE) & is_used & ~has_failed

    is_unsecured = is_in(batch["application"], "TLS") & is_valid(batch["connect_dur"])
    is_unsecured &= ~is_valid(batch["tls_dur"]) & ~is_used
    waited = np.minimum(to_numpy(batch["_ended_ts"], NEVER), ends) - ts
    is_overdue = waited - to_numpy(batch["connect_dur"], 0) > _PATIENCE_NS
    is_stuck = to_numpy(batch["_is_stuck"], 0) & is_overdue
    yield "tls_stuck", waited, is_unsecured & is_stuck
    sent = to_numpy(batch["server_bytes"])
    is_ended = (sent > 0) | ~to_numpy(batch["_ended_by_client"], 1)
    is_unsecured &= (sent <= _TLS_ALERT_BYTES) & ~is_stuck
    yield "tls_refused", np.minimum(waited, lasted), is_unsecured & is_ended
    yield "tls_unanswered", waited, is_unsecured & ~is_ended & is_overdue


def _of_connections(
    batch: pa.RecordBatch, services: Services, texts: Names, kind: str, dur: Int64s, chosen: Mask
) -> _Cases:
    own = filtered(batch, chosen)
    service, nothing = services.numbers(own), np.full(len(own), NONE)
    return _Cases(
        service,
        np.full(len(own), _KIND[kind]),
        to_numpy(own["ts"]),
        dur[chosen],
        nothing,
        to_numpy(own["connection"]),
        services.addresses.encode(own["src"]).astype(np.int64),
        texts.encode(own["_resolver"]).astype(np.int64) if kind == "lookup" else nothing,
    )[service != NONE]


def _of_requests(
    services: Services,
    exchanges: SpooledRows,
    connections: SpooledRows,
    captures: _Captures,
    found: Setbacks,
    texts: Names,
) -> Iterator[_Cases]:
    """Say why each request has no reply. One that was cut off or cancelled is no failure."""
    parts = [filtered(batch, ~is_valid(batch["dur"])) for batch in exchanges]
    if not sum(map(len, parts)):
        return
    requests = pa.concat_batches(parts)
    service, ts = services.numbers(requests), to_numpy(requests["ts"])
    ids, own = to_numpy(requests["exchange"]), _connections_of(requests, connections)
    is_tcp = is_in(requests["protocol"], "TCP")
    given_up = to_numpy(requests["_given_up_ts"], NEVER)
    closed = to_numpy(own["_ended_ts"], NEVER)
    # A client may close its own half, and still wait for the reply.
    by_server = (closed < given_up) & ~to_numpy(own["_ended_by_client"], 1)
    ended = np.maximum(np.minimum(closed, given_up), ts)
    waited = np.minimum(ended, captures.ends(own)) - ts

    slowest = np.array([each.times.max for each in services.all] + [0])[service]
    usual = np.array([s.round_trip.p99 if s.round_trip else 0 for s in services.all] + [0])[service]
    has_begun = is_tcp & is_valid(requests["reply_journey"])
    places = _places_of_drops(ids, captures.tables, texts)
    is_cut_off = (ended == NEVER) & (has_begun | (waited <= np.maximum(slowest, _PATIENCE_NS)))
    is_prompt = waited <= np.maximum(2 * usual, NOTICEABLE_NS)
    # Only HTTP/1 states how long a reply is. Any other that has begun may be an endless stream.
    has_stalled = is_in(own["application"], "HTTP/1") & (to_numpy(own["zero_windows"]) == 0)
    has_stalled &= ended - to_numpy(own["_replied_ts"], 0) > _PATIENCE_NS
    is_cancelled = (ended != NEVER) & ~by_server & ((has_begun & ~has_stalled) | is_prompt)
    is_reset = by_server & is_in(own["outcome"], "reset")
    # In an unknown protocol, a last message that the server answers by closing is a goodbye.
    is_goodbye = (to_numpy(own["_turns_from"]) == 0) & (waited < _SHORTEST_TIMEOUT_NS)
    is_goodbye &= by_server & ~is_reset & is_valid(own["_replied_ts"])
    is_rejected = captures.rejected(requests, ~has_begun & ~by_server)
    is_stuck = to_numpy(own["_is_stuck"], 0) & (waited > _PATIENCE_NS)
    is_failure = ~(is_cut_off | is_cancelled | is_goodbye) | (places != NONE)
    is_failure |= is_rejected | is_stuck
    reasons = {"cut_off": is_cut_off, "cancelled": is_cancelled, "goodbye": is_goodbye}
    for reason, chosen in reasons.items():
        for number, rows in rows_by_key(service[chosen & ~is_failure]):
            found.left_out[number][reason] += len(rows)
    kinds = {
        "reset": is_reset,
        "rejected": is_rejected,
        "dropped": places != NONE,
        "stuck": is_stuck,
        "closed": by_server,
        "unheard": to_numpy(own["_is_unheard"], 0),
    }
    yield _Cases(
        service,
        np.select(list(kinds.values()), [_KIND[name] for name in kinds], _KIND["unanswered"]),
        ts,
        # Nothing shows when the sender of a datagram gave up, but its next try.
        np.where(is_tcp, waited, 0),
        ids,
        to_numpy(requests["connection"]),
        services.addresses.encode(requests["src"]).astype(np.int64),
        places,
    )[is_failure & (service != NONE)]


def _connections_of(requests: pa.RecordBatch, connections: SpooledRows) -> pa.Table:
    """Return a row for each request, which is null where it has no TCP connection."""
    wanted = to_numpy(requests["connection"])
    among = IdSet([wanted])
    parts = (filtered(b, among.contains(to_numpy(b["connection"]))) for b in connections)
    known = pa.Table.from_batches(parts, connections.schema)
    rows = find(wanted, to_numpy(known["connection"]))
    return known.take(nullable(rows, rows != NONE))


def _places_of_drops(exchanges: Int64s, tables: Tables, texts: Names) -> Int64s:
    """Say where a packet of each exchange was seen to be dropped, if one was."""
    places = places_of_drops(tables, IdSet([exchanges]))
    codes = texts.codes(places.values()).astype(np.int64)
    return lookup(codes, find(exchanges, np.fromiter(places, np.int64)))


def places_of_drops(tables: Tables, exchanges: IdSet) -> dict[int, str]:
    """Map those of some exchanges that lost a packet between two points to that place."""
    places = {}
    columns = ["_exchange", "_last_point", "_missed_point"]
    for batch in tables.batches("journeys", columns) if len(tables.rows("points")) > 1 else ():
        lost = is_valid(batch[2]) & exchanges.contains(to_numpy(batch[0]))
        for exchange, seen, missed in zip(*filtered(batch, lost).to_pydict().values(), strict=True):
            places[exchange] = f"between {seen} and {missed}"
    return places


def _with_back_off(
    cases: _Cases, services: Services, exchanges: SpooledRows, connections: SpooledRows
) -> _Cases:
    """Add to each failure the pause until its client next tried the service."""
    failures = np.flatnonzero(np.isin(cases.kind, [_KIND[name] for name in FAILURES]))
    if not len(failures):
        return cases
    ends = (cases.ts + cases.dur)[failures]
    keys = hashed(cases.service[failures], cases.client[failures]).view(np.int64)
    latest = History(keys, ends, np.arange(len(failures)))
    pauses = np.full(len(failures), NEVER)
    for batch in chain(exchanges, connections):
        clients = services.addresses.encode(batch["src"]).astype(np.int64)
        ts = to_numpy(batch["ts"])
        before = latest.at(hashed(services.numbers(batch), clients).view(np.int64), ts - 1)
        np.minimum.at(pauses, before[before != NONE], (ts - ends[before])[before != NONE])
    dur = cases.dur.copy()
    dur[failures] += np.where(pauses <= _LONGEST_BACK_OFF_NS, pauses, 0)
    return replace(cases, dur=dur)

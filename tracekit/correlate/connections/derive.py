"""Deriving `connections`, their stalls and each packet's marks, in one pass over each capture."""

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, labels, null_if_negative, nullable, to_numpy
from tracekit.columns.budget import working_bytes
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.intervals import SECOND
from tracekit.columns.parallel import made_ahead
from tracekit.columns.rows import NEVER, NO_ROWS, NONE
from tracekit.columns.spool import SpooledRows
from tracekit.correlate.connections._tracking import CONNECTION, TIME_SHIFT, Tracker, last_stalls
from tracekit.correlate.connections.headers import COLUMNS, TRANSPORTS, HeaderReader, is_tls_alert
from tracekit.correlate.connections.naming import Naming
from tracekit.model.catalog.connections import OUTCOMES, STALLS
from tracekit.model.catalog.network import Mark
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Values
from tracekit.model.tables import DerivedSink, Tables

MIRRORED = Problem(
    "mirrored_packets",
    "info",
    "{count} packets are exact copies of the one before, as a mirror port makes them. They are in "
    "`packets`, but count as neither retransmissions nor requests",
)
FORGOTTEN = Problem(
    "connections_forgotten",
    "warning",
    "more connections were open at once than the memory budget holds, so the {count} idlest were "
    "closed early, and any later packets of theirs start new ones; raise --memory",
)

# Up to this many connections are kept to the end, so that a late packet still finds its own.
_ALWAYS_KEPT = 1 << 14
# Beyond that, idle ones are closed. A FIN is repeated within seconds; NATs forget UDP in minutes.
_LINGER_NS, _DATAGRAM_IDLE_NS = 5 * SECOND, 120 * SECOND
_STALL_FIELDS = ("connection", "start", "end", "episode", "kind", "is_client")
_STALL_ROWS = pa.schema(dict.fromkeys(_STALL_FIELDS, pa.int64()))
_COUNTS = ("retransmissions", "zero_windows", "resets")
# What a stall was, once its episode is revoked: the repeat was needless, or the window grew.
_IF_REVOKED = np.array(
    [list(STALLS).index("round_trip" if s == "window_limited" else "late_ack") for s in STALLS]
)


def derive_connections(tables: Tables, sink: DerivedSink) -> None:
    first_id = 1
    for row in tables.rows("sources"):
        if tables.has_rows("packets", row["source"]):
            first_id = _Capture(tables, sink, row["source"], row["machine"], first_id).follow()


def _times(shifted: Int64s) -> pa.Array:
    return nullable(shifted - TIME_SHIFT, shifted != 0)


class _Capture:
    """Whether a retransmission was needed shows later, so marks and stalls are written last."""

    def __init__(
        self, tables: Tables, sink: DerivedSink, source: str, machine: str, first_id: int
    ) -> None:
        self._tables, self._sink, self._source, self._machine = tables, sink, source, machine
        self._reader = HeaderReader()
        self._naming = Naming(tables, source, self._reader.addresses, first_id)
        self._tracker = Tracker(first_id, self._naming.servers)
        self._stalls = SpooledRows(_STALL_ROWS)
        self._revoked = [NO_ROWS]
        self._next_sweep = 2 * _ALWAYS_KEPT

    def follow(self) -> int:
        """Return the next free id."""
        batches = self._tables.batches("packets", COLUMNS, self._source)
        marked = []
        for batch, (headers, rows) in made_ahead((b, self._reader.read(b)) for b in batches):
            tracker, count = self._tracker, self._tracker.count
            groups, firsts = distinct_by_hash(np.append(self._open["key"], headers.key))
            # Of connections on the same ports, the latest has the highest row.
            slots = np.full(len(firsts), NONE)
            slots[groups[:count]] = np.arange(count)
            ids, marks = np.full(len(batch), NONE), np.zeros(len(batch), np.uint8)
            ids[rows], marks[rows] = tracker.track(headers, groups[count:], slots)
            marks[is_tls_alert(batch)] |= np.uint8(Mark.ASIDE)
            stalls, repairs, revoked = tracker.drain()
            marked.append((marks, np.arange(len(batch))[rows][repairs[:, 0]], repairs[:, 1]))
            self._keep_stalls(stalls)
            self._revoked.append(revoked)
            self._sink.fill("packets", {"connection": null_if_negative(ids)}, self._source)
            self._naming.add(self._open[count:], to_numpy(batch["frame"]), ids)
            if tracker.count > self._next_sweep:
                self._close_idle()
        self._close(self._open)
        self._write_late(marked)
        return self._tracker.next_id

    @property
    def _open(self) -> Array:
        return self._tracker.table[: self._tracker.count]

    def _close_idle(self) -> None:
        table = self._open
        idle = table["last_ts"].max() - table["last_ts"]
        is_over = (table["is_superseded"] != 0) | ((table["ended_ts"] != 0) & (idle > _LINGER_NS))
        is_over |= (table["protocol"] != 0) & (idle > _DATAGRAM_IDLE_NS)
        kept = np.flatnonzero(~is_over)
        if (excess := len(kept) - working_bytes() // 8 // CONNECTION.itemsize) > 0:
            is_over[kept[np.argsort(-idle[kept], kind="stable")[:excess]]] = True
            self._sink.report(FORGOTTEN, excess, self._source)
        # NumPy copies nested structs field by field, and plain bytes at once.
        raw = table.view(f"V{CONNECTION.itemsize}")
        self._close(raw[is_over].view(CONNECTION))
        self._tracker.count = count = int(np.count_nonzero(~is_over))
        raw[:count] = raw[~is_over]
        self._next_sweep = count + max(count // 2, _ALWAYS_KEPT)

    def _close(self, closed: Array) -> None:
        self._keep_stalls(last_stalls(closed))
        rows = np.flatnonzero(closed["id"] != NONE)

        def field(name: str, side: str | None = None) -> Array:
            values: Array = (closed[side] if side else closed)[name][rows]
            return values

        is_tcp = field("protocol") == 0
        ts, opened, established = field("first_ts"), field("opened_ts"), field("established_ts")
        ended, by_client = field("ended_ts"), field("ended_by_client") != 0
        has_rtt, server_rtt = field("rtt") != NONE, field("rtt", "server")
        losses = np.stack([field("loss_ts", side) for side in ("client", "server")])
        loss_ts = losses.min(axis=0, where=losses != 0, initial=NEVER)
        was_reset = field("ended_by_reset") != 0
        is_unaccepted = (opened != 0) & (field("syn_ts", "server") == 0)
        is_unaccepted &= field("bytes", "client") + field("bytes", "server") == 0
        is_silent = field("next", "server") == 0
        outcome = np.select(
            [~is_tcp, is_unaccepted & was_reset & ~by_client, is_unaccepted & is_silent, was_reset],
            [NONE, *map(list(OUTCOMES).index, ("refused", "unanswered", "reset"))],
            (ended != 0).astype(np.int64),
        )
        columns: dict[str, Values] = {
            "connection": field("id"),
            "ts": ts,
            "dur": field("last_ts") - ts,
            "protocol": labels(field("protocol"), TRANSPORTS),
            "packets": field("packets"),
            "rtt_ns": null_if_negative(field("rtt")),
            "connect_dur": nullable(established - opened, (opened != 0) & (established != 0)),
            **{name: nullable(field(name), is_tcp) for name in _COUNTS},
            "outcome": labels(outcome, list(OUTCOMES)),
            "source": self._source,
            "machine": self._machine,
            "_server_rtt_ns": nullable(server_rtt, has_rtt),
            "_client_rtt_ns": nullable(field("rtt", "client"), has_rtt),
            "_server_ack_ns": nullable(server_rtt, ~has_rtt & (server_rtt != NONE)),
            "_is_syn_repeated": field("syn_repeats") > 0,
            "_client_pause_ns": field("second_pause", "client"),
            "_loss_ts": _times(np.where(loss_ts == NEVER, 0, loss_ts)),
            "_replied_ts": _times(field("data_ts", "server")),
            "_undelivered_ns": field("undelivered", "server"),
            "_cut_short_ns": nullable(field("cut_short"), field("cut_short") > 0),
            "_is_stuck": field("is_stuck") != 0,
            "_is_unheard": field("is_unheard") != 0,
            "_ended_ts": _times(ended),
            "_ended_by_client": nullable(by_client, ended != 0),
        }
        for end, side in (("src", "client"), ("dst", "server")):
            columns[end] = self._reader.addresses.column(field("address", side))
            columns[f"{end}_port"] = null_if_negative(field("port", side).astype(np.int32))
            columns[f"{side}_bytes"] = field("bytes", side)
        columns |= self._naming.describe(field("id"), field("is_quic") != 0)
        self._sink.emit("connections", columns)

    def _keep_stalls(self, stalls: Array) -> None:
        columns = [nullable(stalls[name].astype(np.int64)) for name in _STALL_FIELDS]
        self._stalls.extend([pa.RecordBatch.from_arrays(columns, schema=_STALL_ROWS)])

    def _write_late(self, marked: list[tuple[Array, Int64s, Int64s]]) -> None:
        """`marked` holds each batch's marks, and the rows and episodes of its repairs."""
        revoked = np.concatenate(self._revoked)
        for marks, rows, episodes in marked:
            marks[rows[np.isin(episodes, revoked)]] &= ~np.uint8(Mark.REPAIR)
            self._sink.fill("packets", {"_marks": marks}, self._source)
            self._sink.report(
                MIRRORED, int(np.count_nonzero(marks & np.uint8(Mark.MIRRORED))), self._source
            )
        for batch in self._stalls:
            connection, start, end, episode, kind, is_client = map(to_numpy, batch.columns)
            kind = np.where(np.isin(episode, revoked), _IF_REVOKED[kind], kind)
            self._sink.emit(
                "_tcp_stalls",
                {
                    "ts": start - TIME_SHIFT,
                    "dur": end - start,
                    "connection": connection,
                    "from_client": is_client != 0,
                    "stall": labels(kind, list(STALLS)),
                    "source": self._source,
                },
            )

"""Following a packet through one kernel, by the address of its buffer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from tracekit.columns._groups import connect, order_by
from tracekit.columns.arrow import Array, Int64s, Mask, is_valid, to_numpy
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.intervals import MILLISECOND, SECOND
from tracekit.columns.rows import NONE, Rows, changes, run_numbers, unique
from tracekit.columns.strings import Names
from tracekit.correlate.identity import LinkHeaders
from tracekit.correlate.traffic.points import Points
from tracekit.model.tables import Tables

# The headers that lie between an IP packet's length and that of its payload.
_FEWEST_HEADER_BYTES, _MOST_HEADER_BYTES = 28, 128
# Some programs first read only a message's header: 5 bytes of TLS, 4 of MySQL, 9 of HTTP/2.
_LONGEST_PREFIX = 16
# A buffer may wait in a queue as long as any hop, but a call through the stack is brief.
_LONGEST_STEP, _LONGEST_CALL = 3 * SECOND, MILLISECOND
# The kernel logs these for packets that were delivered, too: a FIN that is still queued when its
# socket closes, or a copy of what TCP has already.
_NO_REASONS = (
    *("NOT_SPECIFIED", "CONSUMED", "NOT_DROPPED_YET", "QUEUE_PURGE"),
    *("TCP_OLD_DATA", "TCP_OLD_ACK", "TCP_OLD_SEQUENCE", "TCP_OFOMERGE"),
)
_COLUMNS = ["ts", "kind", "device", "len", "buffer", "reason", "cpu", "tid"]


class EventKind(IntEnum):
    """The values of `_net_events.kind`."""

    QUEUE = 0
    TRANSMIT = 1
    TRANSMITTED = 2
    BACKLOG = 3
    RECEIVE = 4
    COPY = 5
    CONSUME = 6
    FREE = 7


@dataclass(frozen=True)
class Events(Rows):
    ts: Int64s
    source: Array
    kind: Array
    device: Array
    # From the IP header on. Of a copy, the payload alone.
    size: Array
    buffer: Array
    reason: Array
    cpu: Array
    tid: Array


class EventReader:
    """`devices` and `reasons` give the meaning of those columns."""

    def __init__(self, tables: Tables, points: Points) -> None:
        self._tables, self._points = tables, points
        self._kinds = Names(kind.name.lower() for kind in EventKind)
        self.devices, self.reasons = Names(), Names(_NO_REASONS)

    def read(self, source: int) -> Iterator[Events]:
        """Yield the dated events of each batch of a source."""
        name = self._points.sources[source].name
        headers = LinkHeaders(self._tables, name)
        for batch in self._tables.batches("_net_events", _COLUMNS, name):
            kind, reason = self._kinds.encode(batch["kind"]), self.reasons.encode(batch["reason"])
            events = Events(
                to_numpy(batch["ts"]),
                np.full(len(batch), source, np.int32),
                kind,
                self.devices.encode(batch["device"]),
                to_numpy(batch["len"])
                - headers.of(batch["device"]) * (kind <= EventKind.TRANSMITTED),
                to_numpy(batch["buffer"], 0),
                np.where(reason < len(_NO_REASONS), NONE, reason),
                to_numpy(batch["cpu"]),
                to_numpy(batch["tid"]),
            )
            yield events[is_valid(batch["ts"]) & (events.buffer != 0)]


@dataclass(frozen=True)
class Passages(Rows):
    """Events sorted by `passage`, which is one packet's use of a buffer, and then by time."""

    # Where each event came from.
    row: Int64s
    passage: Int64s
    # It is the event that stands for its device, or for the socket.
    is_sighting: Mask
    events: Events


def trace_passages(events: Events) -> Passages:
    """`events` are in time order."""
    events = _with_transmits(events)
    rows = np.flatnonzero(events.kind != EventKind.TRANSMITTED)
    buffers, _ = distinct_by_hash(events.source[rows], events.buffer[rows])
    order = order_by(buffers)
    events = events[rows[order]]
    starts = changes(buffers[order])
    starts[1:] |= ~_continues(events[:-1], events[1:])
    is_sighting = np.isin(
        events.kind, (EventKind.TRANSMIT, EventKind.BACKLOG, EventKind.RECEIVE, EventKind.COPY)
    )
    # A packet that waited in the backlog is captured as it joins it, not as it leaves.
    is_sighting[1:] &= starts[1:] | (events.kind[:-1] != EventKind.BACKLOG)
    return _with_clones(Passages(rows[order], run_numbers(starts), is_sighting, events))


def _with_clones(passages: Passages) -> Passages:
    """Let a packet go on in the clone that a bridge forwards, in place of ending in the bridge.

    A capture makes a bridge promiscuous. It then sends on a clone of each packet, and only
    afterwards receives the original, which it frees.
    """
    events, passage = passages.events, passages.passage
    is_first, is_receive = changes(passage), events.kind == EventKind.RECEIVE
    at_port = np.flatnonzero(is_receive[:-1] & is_receive[1:] & ~is_first[1:])
    if not len(at_port):
        return passages
    by_cpu = np.lexsort((passages.row, events.cpu, events.source))
    following = np.empty_like(by_cpu)
    following[by_cpu] = np.roll(by_cpu, -1)
    clones = following[at_port]
    is_clone = events.kind[clones] <= EventKind.TRANSMIT
    is_clone &= (events.size[clones] == events.size[at_port]) & (clones != by_cpu[0])
    is_clone &= passages.row[clones] < passages.row[at_port + 1]
    is_clone &= ~np.isin(passage[at_port], passage[events.kind == EventKind.COPY])
    # The buffer's last use may have seemed to go on, if nothing logged its end.
    is_first[clones[is_clone]] = True
    passage = run_numbers(is_first)
    originals, clones = passage[at_port[is_clone]], passage[clones[is_clone]]
    joined = connect(int(passage[-1]) + 1, originals, clones)[passage]
    kept = np.flatnonzero(~np.isin(passage, originals) | (events.kind < EventKind.CONSUME))
    began = passages.row[is_first][passage]
    kept = kept[np.lexsort((began[kept], joined[kept]))]
    return replace(passages[kept], passage=run_numbers(changes(joined[kept])))


def _with_transmits(events: Events) -> Events:
    """The driver's return is logged when the buffer may be gone, so it is only a stand-in."""
    has_transmits = np.isin(events.source, unique(events.source[events.kind == EventKind.TRANSMIT]))
    stands_in = (events.kind == EventKind.TRANSMITTED) & ~has_transmits
    return replace(events, kind=np.where(stands_in, EventKind.TRANSMIT, events.kind))


def _continues(last: Events, then: Events) -> Mask:
    """Buffers are reused at once, so only a step that the stack can take continues a passage."""

    def step(before: EventKind, after: EventKind) -> Mask:
        taken: Mask = (last.kind == before) & (then.kind == after)
        return taken

    same_size, same_device = last.size == then.size, last.device == then.device
    same_call = (last.cpu == then.cpu) & (last.tid == then.tid)
    same_call &= then.ts - last.ts <= _LONGEST_CALL
    headers = last.size - then.size
    within_device = step(EventKind.QUEUE, EventKind.TRANSMIT) | step(
        EventKind.BACKLOG, EventKind.RECEIVE
    )
    # Forwarding, and devices on top of others, such as bridges and tunnels.
    onward = np.isin(last.kind, (EventKind.RECEIVE, EventKind.TRANSMIT)) & (
        then.kind <= EventKind.TRANSMIT
    )
    onward |= step(EventKind.RECEIVE, EventKind.RECEIVE)
    across_veth = step(EventKind.TRANSMIT, EventKind.BACKLOG)
    read = step(EventKind.RECEIVE, EventKind.COPY)
    continues: Mask = (
        (within_device & same_device & same_size)
        | (onward & ~same_device & same_call & (abs(headers) <= _MOST_HEADER_BYTES))
        | (across_veth & same_call & same_size)
        | (read & (headers >= _FEWEST_HEADER_BYTES) & (headers <= _MOST_HEADER_BYTES))
        | (read & (headers > _MOST_HEADER_BYTES) & (then.size <= _LONGEST_PREFIX))
        | ((last.kind < EventKind.CONSUME) & (then.kind >= EventKind.CONSUME))
    )
    continues &= then.ts - last.ts <= _LONGEST_STEP
    return continues

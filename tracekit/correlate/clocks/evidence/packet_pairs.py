"""Finding the same packet in two captures, before their clocks are known."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from zlib import crc32

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, codes_and_names, is_in, to_numpy
from tracekit.columns.groups import hashed
from tracekit.columns.rows import changes, spread
from tracekit.correlate.clocks.state import Clock, SyncState
from tracekit.correlate.identity import innermost, is_group

# NAT changes none of these. Payloads alone repeat from one run of a program to the next.
_IDENTITY = ("ip_proto", "ip_id", "tcp_seq", "tcp_ack", "payload_len")
_PORTS = ("src_port", "dst_port")
_TUNNELLED = (*_IDENTITY, *_PORTS, "src", "dst")
_COLUMNS = [
    *("direction", "_fingerprint", "_ttl", "_echo_id", "_echo_seq", "_fragment_offset"),
    *_TUNNELLED,
    *(f"inner_{name}" for name in _TUNNELLED),
]
# Budget: 9 MB of packets for a capture, and 75 MB for all.
_SAMPLED_PER_CAPTURE, _SAMPLED_IN_ALL = 1 << 18, 1 << 21
# Chosen. Copies this close together are one packet on several interfaces of an `any` capture.
_COPIES_NS = 10e6
# Chosen. What holds for this share of a capture's packets is taken to be true of the capture.
_NEARLY_ALL = 0.9

_PACKET = np.dtype(
    [
        ("key", np.uint64),
        ("ports", np.uint64),
        ("time", np.float64),
        ("sender", np.uint32),
        # The sender XOR the receiver, which is the same both ways.
        ("hosts", np.uint32),
        ("ttl", np.int16),
        # 1 if sent, -1 if received, 0 if the file does not say.
        ("outward", np.int16),
    ]
)


class Index:
    """Packets sorted by key and then by time. Each distinct key has its first row and a count."""

    def __init__(self, packets: Array, keys: Array) -> None:
        self._packets, self._order = packets, np.lexsort((packets["time"], keys))
        self._firsts = np.flatnonzero(changes(keys[self._order]))
        self.keys = keys[self._order[self._firsts]]
        self.counts = np.diff(self._firsts, append=len(keys))
        times = packets["time"][self._order]
        self.times = times[self._firsts]
        self.is_single = times[self._firsts + self.counts - 1] - self.times <= _COPIES_NS

    def first(self, chosen: Array, counts: Array) -> Array:
        """Return the first `counts` packets of each chosen key."""
        return self._packets.take(self._order[spread(self._firsts[chosen], counts)])


@dataclass(frozen=True)
class Sample:
    """A capture's unicast IP packets, or those with the smallest keys if there are too many."""

    clock: Clock
    packets: Array

    @cached_property
    def with_ports(self) -> Index:
        return Index(self.packets, self.packets["key"] + self.packets["ports"])

    @cached_property
    def without_ports(self) -> Index:
        return Index(self.packets, self.packets["key"])


@dataclass(frozen=True)
class Pairs:
    """The same packets in two captures. Pairs that are not `is_firm` could be a coincidence."""

    a: Array
    b: Array
    is_firm: bool


def read_samples(state: SyncState, clocks: list[Clock]) -> list[Sample]:
    """Sample each capture by the packets' keys, so that all keep the same packets.

    A capture gets an even share of the whole sample, or its share of all packets if that is more:
    a server must keep enough for each of its clients.
    """
    with_payload = all(_has_payloads(state, clock) for clock in clocks)
    sizes = [sum(map(len, state.tables.batches("packets", ["len"], c.source))) for c in clocks]
    shares = np.maximum(np.divide(sizes, sum(sizes)), 1 / len(clocks))
    limits = np.minimum(shares * _SAMPLED_IN_ALL, _SAMPLED_PER_CAPTURE).astype(int).tolist()
    return [_sample(state, c, with_payload, most) for c, most in zip(clocks, limits, strict=True)]


def pairings(a: Sample, b: Sample) -> Iterator[Pairs]:
    """Yield ways to pair the packets of two captures, the most reliable first."""
    for is_firm in (True, False):
        mine, theirs = (side.with_ports if is_firm else side.without_ports for side in (a, b))
        places = theirs.keys.searchsorted(mine.keys)
        here = np.flatnonzero(places < len(theirs.keys))
        here = here[theirs.keys[places[here]] == mine.keys[here]]
        there = places[here]
        counts = (mine.is_single[here] & theirs.is_single[there]).astype(np.int64)
        yield Pairs(mine.first(here, counts), theirs.first(there, counts), is_firm)
        # Packets that repeat, but equally often in both captures, pair up in order.
        counts = mine.counts[here] * (mine.counts[here] == theirs.counts[there])
        if is_firm and np.count_nonzero(counts) > _NEARLY_ALL * len(here):
            yield Pairs(mine.first(here, counts), theirs.first(there, counts), is_firm=False)


def _has_payloads(state: SyncState, clock: Clock) -> bool:
    """Tell whether the snap length left enough of each payload for a fingerprint."""
    batch = next(state.tables.batches("packets", ["_fingerprint", "payload_len"], clock.source))
    cut = batch["_fingerprint"].null_count - batch["payload_len"].null_count
    return bool(len(batch) - cut >= _NEARLY_ALL * len(batch))


def _sample(state: SyncState, clock: Clock, with_payload: bool, most: int) -> Sample:
    kept, limit = [np.empty(0, _PACKET)], np.iinfo(np.uint64).max
    for batch, times in state.packets(clock, _COLUMNS):
        kept.append(_describe(batch, times, with_payload, limit))
        while sum(map(len, kept)) > most and limit:
            limit //= 2
            kept = [some[some["key"] < limit] for some in kept]
    return Sample(clock, np.concatenate(kept))


def _describe(batch: pa.RecordBatch, times: Array, with_payload: bool, limit: int) -> Array:
    codes, names = codes_and_names(batch["src"])
    senders = {names[code] for code in np.unique(codes[codes >= 0]).tolist()}

    def numbered(addresses: pa.Array) -> Array:
        """Number addresses. A group's is 0: its packets reach many places in no known order."""
        codes, names = codes_and_names(addresses)
        hashes = [0 if is_group(name, name in senders) else crc32(name.encode()) for name in names]
        return np.array([*hashes, 0], np.uint32).take(codes)

    inner, receivers = partial(innermost, batch), innermost(batch, "dst", numbered)
    extras = ["_echo_seq", "_fragment_offset", *(["_fingerprint"] if with_payload else [])]
    keys = hashed(*map(inner, _IDENTITY), *(to_numpy(batch[name], 0) for name in extras))
    rows = np.flatnonzero((keys < limit) & (receivers != 0))
    packets = np.empty(len(rows), _PACKET)
    packets["key"], packets["sender"] = keys[rows], inner("src", numbered)[rows]
    packets["hosts"] = packets["sender"] ^ receivers[rows]
    # A TCP sequence number is proof enough, and survives a NAT that changes ports.
    ports = hashed(*(inner(name)[rows] for name in _PORTS), to_numpy(batch["_echo_id"])[rows])
    packets["ports"] = np.where(inner("tcp_seq")[rows] < 0, ports, 0)
    packets["time"] = times[rows]
    packets["ttl"] = to_numpy(batch["_ttl"])[rows]
    packets["outward"] = is_in(batch["direction"], "out")[rows]
    packets["outward"] -= is_in(batch["direction"], "in")[rows]
    return packets

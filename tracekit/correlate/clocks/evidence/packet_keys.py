"""Finding the same packet in two captures."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from zlib import crc32

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, codes_and_names, is_in, is_valid, to_numpy
from tracekit.correlate.clocks.case import Case, Clock

# NAT changes none of these. Payloads alone repeat from one run of a program to the next.
_IDENTITY = ("ip_proto", "ip_id", "tcp_seq", "tcp_ack", "payload_len")
_PORTS = ("src_port", "dst_port")
_TUNNELLED = (*_IDENTITY, *_PORTS, "src", "dst")
_COLUMNS = [
    *("raw_ts", "direction", "_fingerprint", "_ttl", "_echo_id", "_echo_seq", "_fragment_offset"),
    *_TUNNELLED,
    *(f"inner_{name}" for name in _TUNNELLED),
]
_SAMPLED_PER_CAPTURE = 1 << 18
_SAMPLED_IN_ALL = 1 << 21
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# Copies this close together are one packet on several interfaces of an `any` capture.
_COPIES_NS = 10e6

PACKET = np.dtype(
    [
        ("key", np.uint64),
        ("ports", np.uint64),
        ("time", np.float64),
        ("sender", np.uint32),
        ("receiver", np.uint32),
        ("ttl", np.int16),
        # 1 if sent, -1 if received, 0 if the file does not say.
        ("outward", np.int16),
    ]
)


@dataclass(frozen=True)
class Index:
    """The distinct keys of some packets. `rows` lists the packets by key and then by time."""

    keys: Array
    firsts: Array
    counts: Array
    is_single: Array
    rows: Array

    @classmethod
    def of(cls, keys: Array, times: Array) -> "Index":
        rows = np.lexsort((times, keys))
        firsts = np.flatnonzero(np.diff(keys[rows], prepend=~keys[rows[:1]]))
        counts = np.diff(firsts, append=len(rows))
        is_single = times[rows[firsts + counts - 1]] - times[rows[firsts]] <= _COPIES_NS
        return cls(keys[rows[firsts]], firsts, counts, is_single, rows)


@dataclass(frozen=True)
class Sample:
    """A capture's unicast IP packets, or those with the smallest keys if there are too many."""

    clock: Clock
    packets: Array

    @cached_property
    def with_ports(self) -> Index:
        return Index.of(self.packets["key"] + self.packets["ports"], self.packets["time"])

    @cached_property
    def without_ports(self) -> Index:
        return Index.of(self.packets["key"], self.packets["time"])


@dataclass(frozen=True)
class Pairs:
    """The same packets in two captures. Pairs that are not `is_firm` could be a coincidence."""

    one: Array
    other: Array
    is_firm: bool


def read_samples(case: Case, clocks: list[Clock]) -> list[Sample]:
    """Sampling goes by the key, so every capture keeps the same packets.

    A capture gets an even share of the whole sample, or its share of all packets if that is more:
    a server must keep enough for each of its clients.
    """
    with_payload = all(_has_payloads(case, clock) for clock in clocks)
    sizes = np.array(
        [sum(map(len, case.tables.batches("packets", ["len"], c.source))) for c in clocks]
    )
    shares = np.maximum(sizes / sizes.sum(), 1 / len(clocks))
    limits = np.minimum(shares * _SAMPLED_IN_ALL, _SAMPLED_PER_CAPTURE).astype(int).tolist()
    return [
        Sample(clock, _read_sample(case, clock, with_payload, most))
        for clock, most in zip(clocks, limits, strict=True)
    ]


def pairings(one: Sample, other: Sample) -> Iterator[Pairs]:
    """Yield ways to pair the packets of two captures, the most reliable first."""
    mine, theirs = one.with_ports, other.with_ports
    here, there = _shared(mine, theirs)
    yield Pairs(*_singles(one, mine, here, other, theirs, there), is_firm=True)
    counts = mine.counts[here]
    if len(here) and np.mean(same := counts == theirs.counts[there]) > 0.9:
        # Packets that repeat, but equally often in both captures, pair up in order.
        counts = counts[same]
        nth = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        yield Pairs(
            one.packets[mine.rows[np.repeat(mine.firsts[here[same]], counts) + nth]],
            other.packets[theirs.rows[np.repeat(theirs.firsts[there[same]], counts) + nth]],
            is_firm=False,
        )
    mine, theirs = one.without_ports, other.without_ports
    here, there = _shared(mine, theirs)
    yield Pairs(*_singles(one, mine, here, other, theirs, there), is_firm=False)


def _shared(mine: Index, theirs: Index) -> tuple[Array, Array]:
    places = theirs.keys.searchsorted(mine.keys)
    here = np.flatnonzero(places < len(theirs.keys))
    here = here[theirs.keys[places[here]] == mine.keys[here]]
    return here, places[here]


def _singles(
    one: Sample, mine: Index, here: Array, other: Sample, theirs: Index, there: Array
) -> tuple[Array, Array]:
    single = mine.is_single[here] & theirs.is_single[there]
    return (
        one.packets[mine.rows[mine.firsts[here[single]]]],
        other.packets[theirs.rows[theirs.firsts[there[single]]]],
    )


def _has_payloads(case: Case, clock: Clock) -> bool:
    """Tell whether the snap length left enough of each payload for a fingerprint."""
    batch = next(case.tables.batches("packets", ["_fingerprint", "payload_len"], clock.source))
    cut = batch["_fingerprint"].null_count - batch["payload_len"].null_count
    return bool(cut <= len(batch) // 10)


def _read_sample(case: Case, clock: Clock, with_payload: bool, most: int) -> Array:
    kept, limit = [np.empty(0, PACKET)], np.iinfo(np.uint64).max
    for batch in case.tables.batches("packets", _COLUMNS, clock.source):
        kept.append(_describe(batch, clock, with_payload, limit))
        while sum(map(len, kept)) > most and limit:
            limit //= 2
            kept = [some[some["key"] < limit] for some in kept]
    return np.concatenate(kept)


def _describe(batch: pa.RecordBatch, clock: Clock, with_payload: bool, limit: int) -> Array:
    is_tunnelled = is_valid(batch["inner_src"])

    def innermost(name: str) -> Array:
        read = _addresses if name in ("src", "dst") else to_numpy
        if not is_tunnelled.any():
            return read(batch[name])
        return np.where(is_tunnelled, read(batch[f"inner_{name}"]), read(batch[name]))

    extras = ["_echo_seq", "_fragment_offset", *(["_fingerprint"] if with_payload else [])]
    keys = _hash([*map(innermost, _IDENTITY), *(to_numpy(batch[name], 0) for name in extras)])
    receivers = innermost("dst")
    rows = np.flatnonzero((keys < limit) & (receivers != 0) & is_valid(batch["raw_ts"]))
    packets = np.empty(len(rows), PACKET)
    packets["key"], packets["receiver"] = keys[rows], receivers[rows]
    # A TCP sequence number is proof enough, and survives a NAT that changes ports.
    ports = _hash([*(innermost(name)[rows] for name in _PORTS), to_numpy(batch["_echo_id"])[rows]])
    packets["ports"] = np.where(innermost("tcp_seq")[rows] < 0, ports, 0)
    packets["time"] = clock.elapsed(batch["raw_ts"])[rows]
    packets["sender"] = innermost("src")[rows]
    packets["ttl"] = to_numpy(batch["_ttl"])[rows]
    packets["outward"] = is_in(batch["direction"], "out")[rows]
    packets["outward"] -= is_in(batch["direction"], "in")[rows]
    return packets


def _hash(columns: list[Array]) -> Array:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes += column.astype(np.uint64)
        hashes *= _MIXER
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _addresses(column: pa.Array) -> Array:
    """Number each address. A group's is 0: its packets reach many places in no known order."""
    codes, names = codes_and_names(column)
    hashes = [0 if _is_group(name) else crc32(name.encode()) for name in names]
    numbered: Array = np.array([*hashes, 0], np.uint32)[codes]
    return numbered


def _is_group(address: str) -> bool:
    if ":" in address:
        return address.startswith("ff") and address.index(":") == 4
    return int(address.partition(".")[0]) >= 224 or address.endswith(".255")

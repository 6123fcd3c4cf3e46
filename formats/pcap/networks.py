"""Whether equal addresses under different VLAN or tunnel ids are one flow, for `_segment`."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from tracekit.columns.arrow import Int64s, contiguous
from tracekit.columns.groups import distinct_by_hash
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.decoding import Decoded

# An acknowledgement this near a sequence number is of the same connection: that is four times
# Linux's largest send buffer, and unrelated numbers are as near once in 128 times.
_NEAR = 1 << 24
_SEQUENCE_NUMBERS = 1 << 32
# A hostile file could give one pair of ports any number of ids. Further ones stand for themselves.
_MOST_FLOWS_PER_ROUTE = 64

_End = tuple[str, int]


class _First(NamedTuple):
    """The first packet of one direction under one id. Without TCP, `seq` and `ack` are -1."""

    network: int
    seq: int
    ack: int
    fingerprint: int

    def repeats(self, other: "_First") -> bool:
        return self[1:] == other[1:]

    def may_answer(self, other: "_First") -> bool:
        return min(self.seq, other.seq) < 0 or any(
            (ack - seq + _NEAR) % _SEQUENCE_NUMBERS < 2 * _NEAR
            for ack, seq in ((self.ack, other.seq), (other.ack, self.seq))
        )


@dataclass(slots=True)
class _Flow:
    segment: int
    # For each direction, by id.
    firsts: tuple[dict[int, _First], dict[int, _First]] = field(default_factory=lambda: ({}, {}))


class Networks:
    """A flow's `_segment` is the id of its first packet.

    Another id starts another flow between the same ports, unless its first packet is a copy or the
    first answer. Copies come from a capture before and after routing or wrapping. Answers have
    other ids where a mirror port tags one direction, or a tunnel's id depends on the sender.
    """

    def __init__(self) -> None:
        # The route that has been idle longest comes first.
        self._flows: dict[tuple[_End, _End], list[_Flow]] = {}
        # While all packets have one id there is nothing to decide, and only the last chunk is kept.
        self._is_mixed = False
        self._last: tuple[int, Decoded] | None = None

    def label(self, decoded: Decoded) -> Decoded:
        """Replace the ids in a chunk's `_segment` with those of their flows."""
        if "src" not in decoded.columns:
            return decoded
        if not self._is_mixed:
            only = self._only_id(decoded)
            if only is not None and (self._last is None or self._last[0] == only):
                self._last = only, decoded
                return decoded
            if self._last:
                self._segments(self._last[1])
            self._is_mixed, self._last = True, None
        return replace(decoded, columns={**decoded.columns, "_segment": self._segments(decoded)})

    def _only_id(self, decoded: Decoded) -> int | None:
        if isinstance(ids := decoded.columns["_segment"], int):
            return ids
        ids = decoded.numbers("_segment")[decoded.numbers("src") >= 0]
        return int(ids[0]) if (ids == ids[0]).all() else None

    def _segments(self, decoded: Decoded) -> Int64s:
        segments, rows = decoded.numbers("_segment").copy(), decoded.numbers("src") >= 0
        keys = [decoded.innermost(name)[rows] for name in ("src", "src_port", "dst", "dst_port")]
        groups, firsts = distinct_by_hash(*keys, segments[rows])
        chosen = np.flatnonzero(rows)[firsts]
        names = contiguous(decoded.columns["src"]).dictionary.to_pylist()
        numbers = segments, decoded.innermost("tcp_seq"), decoded.innermost("tcp_ack")
        packets = map(
            _First,
            *(column[chosen].tolist() for column in numbers),
            decoded.numbers("_fingerprint")[chosen].view(np.int64).tolist(),
        )
        found = [
            self._segment_of((names[src], src_port), (names[dst], dst_port), first)
            for src, src_port, dst, dst_port, first in zip(
                *(key[firsts].tolist() for key in keys), packets, strict=True
            )
        ]
        segments[rows] = np.array(found, np.int64)[groups]
        for idle in list(islice(self._flows, max(len(self._flows) - limits.MAX_CONNECTIONS, 0))):
            del self._flows[idle]
        return segments

    def _segment_of(self, src: _End, dst: _End, first: _First) -> int:
        side, route = (1, (dst, src)) if src > dst else (0, (src, dst))
        flows = self._flows[route] = self._flows.pop(route, [])
        if (flow := _flow_of(flows, side, first)) is None:
            flow = _Flow(first.network)
            if len(flows) < _MOST_FLOWS_PER_ROUTE:
                flows.append(flow)
        if len(flow.firsts[side]) < _MOST_FLOWS_PER_ROUTE:
            flow.firsts[side].setdefault(first.network, first)
        return flow.segment


def _flow_of(flows: list[_Flow], side: int, first: _First) -> _Flow | None:
    for direction in side, 1 - side:
        for flow in flows:
            if first.network in flow.firsts[direction]:
                return flow
    for flow in flows:
        same, opposite = flow.firsts[side].values(), flow.firsts[1 - side].values()
        if any(map(first.repeats, same)) or (not same and any(map(first.may_answer, opposite))):
            return flow
    return None

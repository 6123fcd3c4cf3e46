"""Finding the flows that NAT has renamed, by what it leaves alone."""

from dataclasses import replace

import numpy as np

from tracekit.columns._groups import connect
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, find, hashed
from tracekit.columns.rows import NO_ROWS, NONE, marked, unique
from tracekit.correlate.traffic.lookalikes import cluster, repeats
from tracekit.correlate.traffic.packets import TCP, Packets
from tracekit.correlate.traffic.points import Points

# This many packets with the same id and payload prove a renaming that leaves no address as it was.
_PROOF = 3


class Translations:
    """Remembers each renamed flow, so that it keeps one name from window to window."""

    def __init__(self, points: Points) -> None:
        self._points = points
        self._renamed = self._original = np.empty(0, np.uint64)

    def undo(self, packets: Packets) -> Packets:
        """Give each packet the flow that it was first seen in."""
        packets = self._with_known_names(packets)
        flow, firsts = distinct_by_hash(packets.content.flow)
        one, other = _renamings(packets, flow, self._points)
        if not len(one):
            return packets
        self._learn(packets.content.flow[firsts], one, other)
        return self._with_known_names(packets)

    def _learn(self, flows: Array, one: Int64s, other: Int64s) -> None:
        """The two directions are renamed together, even if only one of them was proved."""
        conversation, firsts = distinct_by_hash(flows >> 1)
        names = (flows[firsts] & ~np.uint64(1)).repeat(2) | np.resize(
            [False, True], 2 * len(firsts)
        )
        node = 2 * conversation + (flows & 1).astype(np.int64)
        links = (np.concatenate([node[end], node[end] ^ 1]) for end in (one, other))
        roots = connect(len(names), *links)
        moved = roots != np.arange(len(names))
        self._renamed = np.concatenate([self._renamed, names[moved]])
        self._original = np.concatenate([self._original, names[roots[moved]]])
        self._original = self._originals(self._original)

    def _originals(self, flows: Array) -> Array:
        rows = find(flows, self._renamed)
        return np.where(rows == NONE, flows, self._original[rows])

    def _with_known_names(self, packets: Packets) -> Packets:
        if not len(self._renamed):
            return packets
        content = replace(packets.content, flow=self._originals(packets.content.flow))
        return replace(packets, content=content)


def _renamings(packets: Packets, flow: Int64s, points: Points) -> tuple[Int64s, Int64s]:
    """Return pairs of flows that no capture point has both of, and that carry the same packets."""
    _, sites = distinct_by_hash(flow * len(points.capture_points) + packets.capture_point)
    flow_of_site, capture_of_site = flow[sites], packets.capture_point[sites]
    in_group = np.bincount(points.clock_group_of)[points.clock_group_of[capture_of_site]]
    partial = marked(len(sites), flow_of_site[np.bincount(flow_of_site)[flow_of_site] < in_group])
    rows = np.flatnonzero(partial[flow] & (packets.fragment_offset <= 0))
    if not len(rows):
        return rows, rows
    candidates, flow = packets[rows], flow[rows]
    first, then = _lookalikes(candidates, points)
    differ = flow[first] != flow[then]
    first, then = first[differ], then[differ]
    pair, examples = distinct_by_hash(flow[first], flow[then])
    votes = np.bincount(pair, _weights(candidates[first], candidates[then]))
    proved = examples[votes >= _PROOF]
    one, other = flow[first[proved]], flow[then[proved]]
    apart = ~_share_a_point(one, other, flow_of_site, capture_of_site, points)
    return one[apart], other[apart]


def _lookalikes(packets: Packets, points: Points) -> tuple[Int64s, Int64s]:
    """Pair packets at different capture points that agree in everything but addresses and ports."""
    content = packets.content
    keys = hashed(
        points.clock_group_of[packets.capture_point],
        packets.ip_id,
        *(content.protocol, content.seq, content.ack, content.flags, content.length),
    )
    # A short snap length must not tell two packets apart.
    group, firsts = distinct_by_hash(keys)
    blind = marked(len(firsts), group[content.fingerprint == 0])[group]
    keys = hashed(keys, content.fingerprint * ~blind)
    leads = ~marked(len(keys), repeats(packets, keys, points)[0])
    has_id = (packets.ip_id > 0) | (content.protocol == TCP)
    pairs = [(NO_ROWS, NO_ROWS)]
    # Without an id, a packet and its echo differ only in their ends, so one of those must stay.
    for chosen, kept_end in (
        (has_id, ()),
        (~has_id, (content.src, content.src_port)),
        (~has_id, (content.dst, content.dst_port)),
    ):
        if len(rows := np.flatnonzero(chosen & leads)):
            clusters = cluster(
                hashed(keys, *kept_end)[rows], packets.ts[rows], packets.capture_point[rows]
            )
            clusters = clusters.where(clusters.plain)
            at = clusters.neighbours()
            pairs.append((rows[clusters.rows[at]], rows[clusters.rows[at + 1]]))
    first, then = zip(*pairs, strict=True)
    return np.concatenate(first), np.concatenate(then)


def _weights(one: Packets, other: Packets) -> Array:
    """Weigh each pair of lookalikes as evidence. `_PROOF` is enough by itself."""
    a, b = one.content, other.content
    same_sender = (a.src == b.src) & (a.src_port == b.src_port)
    same_receiver = (a.dst == b.dst) & (a.dst_port == b.dst_port)
    keeps_an_end = same_sender | same_receiver
    has_payload = (a.fingerprint != 0) & (b.fingerprint != 0) & (a.length > 0)
    has_id = one.ip_id > 0
    # Without an IP id, only a router's mark tells NAT from a program that relays the payload.
    proves = keeps_an_end & (has_id | has_payload & (one.ttl != other.ttl))
    return np.where(proves | (a.protocol == TCP), _PROOF, has_id)


def _share_a_point(
    one: Int64s, other: Int64s, flows: Int64s, capture_points: Array, points: Points
) -> Mask:
    """The arrays list where each flow was seen. An undivided point can be on both sides."""
    shared = np.zeros(len(one), np.bool_)
    for capture_point in unique(capture_points[~points.is_undivided[capture_points]]).tolist():
        seen = marked(len(flows), flows[capture_points == capture_point])
        shared |= seen[one] & seen[other]
    return shared

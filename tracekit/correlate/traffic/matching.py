"""Deciding which packets, at different capture points, are one packet."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import connect, order_by
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, find, hashed
from tracekit.columns.intervals import MICROSECOND, MILLISECOND
from tracekit.columns.rows import NO_ROWS, NONE, changes, marked, ranges
from tracekit.correlate.traffic.lookalikes import LONGEST_HOP, Clusters, cluster, fragments, repeats
from tracekit.correlate.traffic.packets import TCP, Packets
from tracekit.correlate.traffic.points import Points
from tracekit.correlate.traffic.queues import pair_in_order
from tracekit.correlate.traffic.routes import Routes
from tracekit.correlate.traffic.tcp import unwrapped

# Packets that are merely alike hint at the order of two points. A true match outweighs many.
_HINT_WEIGHT = 1e-3
# A sighting votes on its order with this many after it. Their own votes imply the rest.
_VOTING_REACH = 8


@dataclass(frozen=True)
class Matches:
    """For each packet: `root` is the earliest packet of its journey."""

    root: Int64s
    # It has rivals for its place at an earlier capture point, or at a later one.
    doubtful_origin: Mask
    doubtful_fate: Mask


def match(packets: Packets, routes: Routes, points: Points) -> Matches:
    """`packets` are in time order. The evidence for the order of points goes to `routes`."""
    links = _Links(packets, routes, points)
    later_fragments, first_fragments = fragments(packets)
    links.add(later_fragments, first_fragments)
    keys = _identities(packets, routes.flow)
    repeated, originals = repeats(packets, keys, points)
    links.add(repeated, originals)
    if packets.capture_point.min() != packets.capture_point.max():
        leads = ~marked(len(packets), np.append(repeated, later_fragments))
        links.match(np.flatnonzero(leads), keys[leads])
        recut = np.flatnonzero(leads & _incomplete_segments(packets, routes, links.roots()))
        if len(recut):
            links.doubtful_origin[recut] = links.doubtful_fate[recut] = False
            links.match(*common_pieces(packets, recut))
    return Matches(links.roots(), links.doubtful_origin, links.doubtful_fate)


def roots_at_one_point(packets: Packets, points: Points) -> Int64s:
    """Return each packet's `root` where only fragments and repeats can share a journey."""
    links, flows = [fragments(packets)], packets.content.flow
    may_repeat = points.is_undivided[packets.capture_point[0]] | packets.is_mirrored
    if may_repeat.any():
        rows = np.flatnonzero(find(flows, flows[may_repeat]) != NONE)
        some = packets[rows]
        keys = _identities(some, distinct_by_hash(some.content.flow)[0])
        repeated, originals = repeats(some, keys, points)
        links.append((rows[repeated], rows[originals]))
    return connect(len(packets), *map(np.concatenate, zip(*links, strict=True)))


def _identities(packets: Packets, flow: Int64s) -> Array:
    """Key each packet by what no hop changes. Checksums are left out, as offload leaves them wrong.

    An IP id stands in for a datagram's length, which fragmentation changes.
    """
    content = packets.content
    is_tcp = content.protocol == TCP
    # A flow goes without fingerprints if any capture point's snap length cut one off.
    blind = marked(len(packets), flow[content.fingerprint == 0])[flow] | is_tcp
    length = content.length * (is_tcp | (packets.ip_id <= 0))
    fingerprint = content.fingerprint * ~blind
    return hashed(flow, packets.ip_id, content.seq, content.ack, content.flags, length, fingerprint)


def _incomplete_segments(packets: Packets, routes: Routes, roots: Int64s) -> Mask:
    """Mark the TCP data that has not been found at every capture point that sees its flow."""
    has_data: Mask = (packets.content.protocol == TCP) & (packets.content.length > 0)
    if not has_data.any():
        return has_data
    _, firsts = distinct_by_hash(routes.flow, packets.capture_point)
    points_of_flow = np.bincount(routes.flow[firsts])
    incomplete: Mask = np.bincount(roots)[roots] != points_of_flow[routes.flow]
    return has_data & incomplete


class _Links:
    """The pairs of packets known to be on one journey."""

    def __init__(self, packets: Packets, routes: Routes, points: Points) -> None:
        self._packets, self._routes, self._points = packets, routes, points
        self._ones, self._others = [NO_ROWS], [NO_ROWS]
        self._roots: Int64s | None = None
        self.doubtful_origin = np.zeros(len(packets), np.bool_)
        self.doubtful_fate = np.zeros(len(packets), np.bool_)

    def add(self, ones: Int64s, others: Int64s) -> None:
        self._ones.append(ones)
        self._others.append(others)
        self._roots = None

    def roots(self) -> Int64s:
        if self._roots is None:
            links = np.concatenate(self._ones), np.concatenate(self._others)
            self._roots = connect(len(self._packets), *links)
        return self._roots

    def match(self, rows: Int64s, keys: Array) -> None:
        """Link the packets in `rows`, which are in time order, that have equal keys."""
        found = cluster(keys, self._packets.ts[rows], self._packets.capture_point[rows])
        found = Clusters(rows[found.rows], found.cluster, found.plain)
        self._link_plain(found.where(found.plain))
        if not found.plain.all():
            self._link_alike(found.where(~found.plain))

    def _link_plain(self, found: Clusters) -> None:
        for distance in range(1, _VOTING_REACH + 1):
            if not len(positions := found.neighbours(distance)):
                break
            self._routes.vote(found.rows[positions], found.rows[positions + distance])
        positions = found.neighbours()
        first, then = found.rows[positions], found.rows[positions + 1]
        possible = ~self._runs_backwards(first, then)
        self.add(first[possible], then[possible])

    def _runs_backwards(self, first: Int64s, then: Int64s) -> Mask:
        """Without an IP id, a packet that is seen downstream first is only a lookalike."""
        packets, backwards = self._packets, self._packets.ip_id[first] <= 0
        if backwards.any():
            ranks = self._routes.ranks()[self._routes.site]
            sources = self._points.source_of[packets.capture_point]
            allowed = self._points.slack(sources[first], sources[then]) + MILLISECOND
            backwards &= ranks[then] < ranks[first]
            backwards &= packets.ts[then] - packets.ts[first] > allowed
        return backwards

    def _link_alike(self, found: Clusters) -> None:
        """Identical packets are told apart by their order, from each capture point to the next."""
        rows, times = found.rows, self._packets.ts[found.rows]
        sources = self._points.source_of[self._packets.capture_point[rows]]
        self._hint_at_order(found, times)
        ranks = self._routes.ranks()[self._routes.site[rows]]
        # The latest sighting so far of each journey.
        is_tail = ranks == 0
        for rank in range(1, int(ranks.max()) + 1):
            arrives = ranks == rank
            source_ahead = np.full(int(found.cluster[-1]) + 1, -1)
            source_ahead[found.cluster[arrives]] = sources[arrives]
            chosen = np.flatnonzero(arrives | is_tail & (source_ahead[found.cluster] >= 0))
            groups, is_later = found.cluster[chosen], arrives[chosen]
            # One ns more puts a packet that two capture points date alike in their order.
            lead = self._points.slack(sources[chosen], source_ahead[groups]) + ~is_later
            pairs = pair_in_order(groups, times[chosen] - lead, is_later, LONGEST_HOP)
            self.add(rows[chosen[pairs.earlier]], rows[chosen[pairs.later]])
            doubtful = chosen[pairs.doubtful]
            self.doubtful_origin[rows[doubtful[arrives[doubtful]]]] = True
            self.doubtful_fate[rows[doubtful[~arrives[doubtful]]]] = True
            is_tail |= arrives
            is_tail[chosen[pairs.earlier]] = is_tail[doubtful[~arrives[doubtful]]] = False

    def _hint_at_order(self, found: Clusters, times: Int64s) -> None:
        """Of two readings of alternating sightings, that with the shorter hops is likelier."""
        at = found.neighbours()
        at = at[
            self._packets.capture_point[found.rows[at]]
            != self._packets.capture_point[found.rows[at + 1]]
        ]
        weights = _HINT_WEIGHT / (1 + (times[at + 1] - times[at]) / MICROSECOND)
        self._routes.vote(found.rows[at], found.rows[at + 1], weights)


# Segments that overlap wildly, as in a damaged file, are not worth unbounded memory.
_MOST_PIECES = 512


def common_pieces(packets: Packets, rows: Int64s) -> tuple[Int64s, Array]:
    """Cut each of the segments in `rows` wherever any other starts.

    Returns the packet of each piece, in time order, and a key that is equal for the same bytes.
    Offload copies the acknowledgement into every piece, and merges only those that agree in it.
    """
    content = packets.content
    groups, _ = distinct_by_hash(content.flow[rows], content.ack[rows])
    order = order_by(groups)
    starts = np.empty(len(rows), np.int64)
    starts[order] = unwrapped(groups[order], content.seq[rows[order]])
    cuts = np.sort(starts)
    cuts = cuts[changes(cuts)]
    first = np.searchsorted(cuts, starts)
    counts = np.searchsorted(cuts, starts + content.length[rows]) - first
    pieces, owners = ranges(first, np.minimum(counts, _MOST_PIECES))
    return rows[owners], pieces

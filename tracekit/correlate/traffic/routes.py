"""The order in which the traffic from one host to another passes the capture points."""

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.rows import NO_ROWS, changes, run_numbers
from tracekit.correlate.traffic.packets import Packets
from tracekit.correlate.traffic.points import Points


class Routes:
    """A host pair is the traffic from one host to another. A site is a host pair at one point.

    `flow`, `host_pair` and `site` number each packet's from 0.
    """

    def __init__(self, packets: Packets, points: Points) -> None:
        self._ttl = packets.ttl
        self.flow, firsts = distinct_by_hash(packets.content.flow)
        # Behind NAT, a flow's addresses are those that it had first.
        hosts = packets.content.src[firsts], packets.content.dst[firsts]
        host_pairs, _ = distinct_by_hash(
            points.clock_group_of[packets.capture_point[firsts]], *hosts
        )
        self.host_pair = host_pairs[self.flow]
        self.site, firsts = distinct_by_hash(
            self.host_pair * len(points.capture_points) + packets.capture_point
        )
        self.capture_of_site: Int64s = packets.capture_point[firsts].astype(np.int64)
        self._pair_of_site = self.host_pair[firsts]
        self._edges = NO_ROWS
        self._votes: Array = np.empty(0)

    def vote(self, first: Int64s, then: Int64s, weights: Array | float = 1.0) -> None:
        """Count that each packet in `first` was seen before the one in `then`, at another point.

        A lower time to live outweighs the clocks.
        """
        one, other = self.site[first], self.site[then]
        spent = self._ttl[first] - self._ttl[then]
        votes = np.where(spent == 0, weights, np.sign(spent)) * np.sign(other - one)
        edges = np.minimum(one, other) * len(self.capture_of_site) + np.maximum(one, other)
        edges = np.concatenate([self._edges, edges])
        groups, firsts = distinct_by_hash(edges)
        self._edges = edges[firsts]
        self._votes = np.bincount(groups, np.concatenate([self._votes, votes]))

    def ranks(self) -> Int64s:
        """Return each site's place along its host pair, from 0, by the votes so far."""
        count = len(self.capture_of_site)
        one, other = np.divmod(self._edges, count)
        before, after = np.where(self._votes >= 0, (one, other), (other, one))
        depths = np.zeros(count, np.int64)
        # No host pair is longer than this, and the bound ends any cycle of contradictory votes.
        for _ in range(int(np.bincount(self._pair_of_site).max())):
            if (depths[after] > depths[before]).all():
                break
            np.maximum.at(depths, after, depths[before] + 1)
        order = np.lexsort((depths, self._pair_of_site))
        starts = changes(self._pair_of_site[order])
        ranks = np.empty(count, np.int64)
        ranks[order] = np.arange(count) - np.flatnonzero(starts)[run_numbers(starts)]
        return ranks

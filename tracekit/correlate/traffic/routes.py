"""The order in which the traffic from one host to another passes the taps."""

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.rows import NO_ROWS, changes, run_numbers
from tracekit.correlate.traffic.packets import Packets
from tracekit.correlate.traffic.places import Places


class Routes:
    """A lane is the traffic from one host to another, and a site is a lane at one tap.

    `flow`, `lane` and `site` number each packet's from 0.
    """

    def __init__(self, packets: Packets, places: Places) -> None:
        self._ttl = packets.ttl
        self.flow, firsts = distinct_by_hash(packets.content.flow)
        # Behind NAT, a flow's addresses are those that it had first.
        hosts = packets.content.src[firsts], packets.content.dst[firsts]
        lanes, _ = distinct_by_hash(places.island_of_tap[packets.tap[firsts]], *hosts)
        self.lane = lanes[self.flow]
        self.site, firsts = distinct_by_hash(self.lane * len(places.taps) + packets.tap)
        self.tap_of_site: Int64s = packets.tap[firsts].astype(np.int64)
        self._lane_of_site = self.lane[firsts]
        self._edges = NO_ROWS
        self._votes: Array = np.empty(0)

    def vote(self, first: Int64s, then: Int64s, weights: Array | float = 1.0) -> None:
        """Count that each packet in `first` was seen before the one in `then`, at another tap.

        A lower time to live outweighs the clocks.
        """
        one, other = self.site[first], self.site[then]
        spent = self._ttl[first] - self._ttl[then]
        votes = np.where(spent == 0, weights, np.sign(spent)) * np.sign(other - one)
        edges = np.minimum(one, other) * len(self.tap_of_site) + np.maximum(one, other)
        edges = np.concatenate([self._edges, edges])
        groups, firsts = distinct_by_hash(edges)
        self._edges = edges[firsts]
        self._votes = np.bincount(groups, np.concatenate([self._votes, votes]))

    def ranks(self) -> Int64s:
        """Return each site's place along its lane, from 0, by the votes so far."""
        count = len(self.tap_of_site)
        one, other = np.divmod(self._edges, count)
        before, after = np.where(self._votes >= 0, (one, other), (other, one))
        depths = np.zeros(count, np.int64)
        # No lane is longer than this, and the bound ends any cycle of contradictory votes.
        for _ in range(int(np.bincount(self._lane_of_site).max())):
            if (depths[after] > depths[before]).all():
                break
            np.maximum.at(depths, after, depths[before] + 1)
        order = np.lexsort((depths, self._lane_of_site))
        starts = changes(self._lane_of_site[order])
        ranks = np.empty(count, np.int64)
        ranks[order] = np.arange(count) - np.flatnonzero(starts)[run_numbers(starts)]
        return ranks

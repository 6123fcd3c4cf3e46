"""Marking TCP segments whose bytes were seen before."""

import numpy as np

from tracekit.columns._groups import order_by, running_max
from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.rows import NONE, changes, marked
from tracekit.correlate.traffic.drops import clear_acknowledged
from tracekit.correlate.traffic.journeys import Journeys
from tracekit.correlate.traffic.packets import FIN, SYN, TCP, Content
from tracekit.correlate.traffic.tcp import segments

_MOST_REMEMBERED = 1 << 17


class Retransmissions:
    """Remembers the furthest segment of each stream from one window to the next."""

    def __init__(self) -> None:
        self._furthest: Content | None = None

    def mark(self, journeys: Journeys, final_count: int) -> None:
        """The first `final_count` journeys will not come again in the next window."""
        rows = np.flatnonzero((journeys.content.protocol == TCP) & ~journeys.doubtful_origin)
        if not len(rows):
            return
        content = journeys.content[rows]
        if self._furthest is not None:
            rows = np.append(np.full(len(self._furthest), NONE), rows)
            content = Content.joined([self._furthest, content])
        found = segments(content, np.arange(len(rows)))
        # A handshake's flags take up a sequence number, and are sent again as data is.
        ends = found.end + (content.flags[found.rows] & (SYN | FIN) != 0)
        sent = np.flatnonzero(ends > found.start)
        sent = sent[order_by(found.stream[sent])]
        if not len(sent):
            return
        reached = running_max(found.stream[sent], ends[sent])
        resent = sent[_repeats_bytes(found.start[sent], ends[sent], reached)]
        journey = rows[found.rows]
        journeys.conclusions.is_resent[journey[resent]] = True
        clear_acknowledged(journeys, journey, found, resent)
        leading = sent[(ends[sent] == reached) & (journey[sent] < final_count)]
        furthest = np.sort(found.rows[leading[np.roll(changes(found.stream[leading]), -1)]])
        self._furthest = content[furthest[-_MOST_REMEMBERED:]]


def is_keepalive(content: Content) -> Mask:
    """Of resent segments, tell which only probe the peer, with its last byte."""
    probes: Mask = (content.length == 1) & (content.flags & (SYN | FIN) == 0)
    return probes


def _repeats_bytes(starts: Int64s, ends: Int64s, reached: Int64s) -> Mask:
    """The first segment to fill a hole may be merely late, so it does not count."""
    before = np.append(NONE, reached[:-1])
    behind = np.flatnonzero(starts < before)
    after_holes = np.flatnonzero(starts > before)
    hole = after_holes[np.searchsorted(before[after_holes], starts[behind], "right") - 1]
    in_hole = behind[ends[behind] <= starts[hole]]
    repeats = marked(len(starts), behind)
    repeats[in_hole[distinct_by_hash(starts[in_hole])[1]]] = False
    return repeats

"""Pairing requests and replies that are single packets."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import order_by, running_max
from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.rows import NO_ROWS, NONE, Rows, marked
from tracekit.correlate.traffic import candidates as kinds
from tracekit.correlate.traffic.assembly import Followed, Outcome
from tracekit.correlate.traffic.candidates import LONGEST_WAIT, Candidates, Pairing
from tracekit.correlate.traffic.packets import ANSWERS, TCP, UDP
from tracekit.correlate.traffic.queues import pair_in_order


@dataclass(frozen=True)
class Messages(Rows):
    """A reply can only answer a request of its `queue`. Queues are numbered from 0."""

    row: Int64s
    queue: Int64s
    is_reply: Mask


@dataclass(frozen=True)
class Answers:
    """As rows of the journeys: the `requests` that are not in doubt, and their `replies`."""

    requests: Int64s
    replies: Int64s
    doubtful: Int64s
    # The replies that came straight after another, and the reply that each of them continues.
    extras: Int64s
    continued: Int64s


def pair_by_id(pool: Followed, is_group: Mask) -> Pairing:
    """Pair ICMP echoes and DNS messages, which say whether they ask or answer."""
    content = pool.journeys.content
    rows = np.flatnonzero((content.protocol != TCP) & (content.flags != 0))
    rows = rows[~is_group[content.dst[rows]]]
    is_reply = content.flags[rows] == ANSWERS
    queues, _ = distinct_by_hash(content.flow[rows] ^ is_reply, content.seq[rows])
    found = find_answers(pool, Messages(rows, queues, is_reply), np.zeros(len(rows), np.bool_))
    requests, replies = found.requests, found.replies
    protocol = np.where(content.protocol[requests] == UDP, kinds.DNS, kinds.ICMP).astype(np.int8)
    sure = np.ones(len(requests), np.bool_)
    candidates = Candidates(requests, requests, replies, replies, protocol, sure, replies == NONE)
    return Pairing(candidates, NO_ROWS, NO_ROWS, len(found.doubtful))


def tally(groups: Int64s, is_second: Mask, count: int) -> tuple[Int64s, Int64s]:
    """Count in each group the rows of the first sort, and those of the second."""
    counts = np.bincount(2 * groups + is_second, minlength=2 * count)
    return counts[::2], counts[1::2]


def find_answers(pool: Followed, messages: Messages, in_bursts: Mask) -> Answers:
    """Pair messages as seen nearest the server, where the fewest are in flight.

    A queue of messages that are `in_bursts` answers each request with a run of replies.
    """
    journeys, count = pool.journeys, int(messages.queue.max(initial=NONE)) + 1
    # Of a packet whose sightings could not be joined, the one nearest the client counts.
    if journeys.doubtful_fate.any():
        is_copy = np.where(
            messages.is_reply,
            journeys.doubtful_fate[messages.row],
            journeys.doubtful_origin[messages.row],
        )
        messages, in_bursts = messages[~is_copy], in_bursts[~is_copy]
    requests = messages.row[~messages.is_reply]
    asked, replied = tally(messages.queue, messages.is_reply, count)
    # A dropped request waits for no reply, unless the replies are enough to disprove the drop.
    is_lost = (journeys.verdicts.outcome[messages.row] == Outcome.DROPPED) & ~messages.is_reply
    is_lost &= (asked > replied)[messages.queue]
    extras, continued = _extra_replies(
        messages, in_bursts | ((asked == 1) & (replied > 1))[messages.queue]
    )
    queued = messages[~is_lost & ~marked(len(messages), extras)]
    rows = queued.row
    stops = journeys.first_stop[rows] + np.where(
        queued.is_reply, journeys.entry[rows], journeys.exit[rows]
    )
    pairs = pair_in_order(queued.queue, pool.stops.first_ts[stops], queued.is_reply, LONGEST_WAIT)
    reply_of = np.full(len(journeys), NONE)
    reply_of[rows[pairs.earlier]] = rows[pairs.later]
    doubtful = rows[pairs.doubtful[~queued.is_reply[pairs.doubtful]]]
    if len(doubtful):
        requests = requests[~marked(len(journeys), doubtful)[requests]]
    return Answers(
        requests, reply_of[requests], doubtful, messages.row[extras], messages.row[continued]
    )


def _extra_replies(messages: Messages, allowed: Mask) -> tuple[Int64s, Int64s]:
    """Return the replies that follow another in their queue, and the first of each such run."""
    rows = np.flatnonzero(allowed)
    rows = rows[order_by(messages.queue[rows])]
    queue, is_reply = messages.queue[rows], messages.is_reply[rows]
    is_extra = np.zeros(len(rows), np.bool_)
    is_extra[1:] = is_reply[1:] & is_reply[:-1] & (queue[1:] == queue[:-1])
    return rows[is_extra], running_max(queue, np.where(is_extra, NONE, rows))[is_extra]

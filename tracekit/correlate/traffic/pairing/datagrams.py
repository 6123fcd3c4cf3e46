"""Pairing requests and replies that are single packets.

Echoes and DNS go by their ids. Other UDP goes by the start of the payload where replies repeat
it, and else by order.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import order_by, running_max
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, find
from tracekit.columns.rows import NO_ROWS, NONE, Rows, marked
from tracekit.correlate.traffic.journeys import JourneyBatch, Outcome
from tracekit.correlate.traffic.packets import ANSWERS, TCP, UDP, Content
from tracekit.correlate.traffic.pairing.candidates import (
    LONGEST_WAIT,
    Candidates,
    PairedBy,
    Pairing,
    Roles,
    service_keys,
)
from tracekit.correlate.traffic.queues import pair_in_order


@dataclass(frozen=True)
class Datagrams(Rows):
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


def pair_by_id(pool: JourneyBatch, is_group: Mask) -> Pairing:
    """Pair ICMP echoes and DNS messages, which say whether they ask or answer."""
    content = pool.journeys.content
    rows = np.flatnonzero(
        (content.protocol != TCP) & (content.flags != 0) & ~pool.journeys.is_parsed
    )
    rows = rows[~is_group[content.dst[rows]]]
    is_reply = content.flags[rows] == ANSWERS
    queues, _ = distinct_by_hash(content.flow[rows] ^ is_reply, content.seq[rows])
    found = _find_answers(pool, Datagrams(rows, queues, is_reply), np.zeros(len(rows), np.bool_))
    requests, replies = found.requests, found.replies
    protocol = np.where(content.protocol[requests] == UDP, PairedBy.DNS, PairedBy.ICMP).astype(
        np.int8
    )
    sure = np.ones(len(requests), np.bool_)
    ids, ends = pool.journeys.conclusions.exchange[requests], (requests, requests, replies, replies)
    candidates = Candidates.unparsed(*ends, protocol, sure, replies == NONE, ids)
    return Pairing(candidates, NO_ROWS, NO_ROWS, len(found.doubtful))


def tally(groups: Int64s, is_second: Mask, count: int) -> tuple[Int64s, Int64s]:
    """Count in each group the rows of the first sort, and those of the second."""
    counts = np.bincount(2 * groups + is_second, minlength=2 * count)
    return counts[::2], counts[1::2]


def _find_answers(pool: JourneyBatch, messages: Datagrams, in_bursts: Mask) -> Answers:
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
    is_lost = (journeys.conclusions.outcome[messages.row] == Outcome.DROPPED) & ~messages.is_reply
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
        # Where order tells little, it does not tell which requests had no reply either.
        is_unsure = 2 * np.bincount(queued.queue[pairs.doubtful], minlength=count) > asked + replied
        is_open = is_unsure[queued.queue] & ~queued.is_reply & (reply_of[rows] == NONE)
        doubtful = np.union1d(doubtful, rows[is_open])
        requests = requests[~marked(len(journeys), doubtful)[requests]]
    return Answers(
        requests, reply_of[requests], doubtful, messages.row[extras], messages.row[continued]
    )


def _extra_replies(messages: Datagrams, allowed: Mask) -> tuple[Int64s, Int64s]:
    """Return the replies that follow another in their queue, and the first of each such run."""
    rows = np.flatnonzero(allowed)
    rows = rows[order_by(messages.queue[rows])]
    queue, is_reply = messages.queue[rows], messages.is_reply[rows]
    is_extra = np.zeros(len(rows), np.bool_)
    is_extra[1:] = is_reply[1:] & is_reply[:-1] & (queue[1:] == queue[:-1])
    return rows[is_extra], running_max(queue, np.where(is_extra, NONE, rows))[is_extra]


# A conversation with this many replies for each request answers in several datagrams.
_BURST_RATIO = 1.5


@dataclass(frozen=True)
class _Tokens:
    """`queue` is each packet's; the other two are each conversation's."""

    queue: Int64s
    # Its packets carry something that tells them apart, and that replies repeat.
    are_echoed: Mask
    # Positive if the side that spoke first asks, and negative if it answers.
    evidence: Array


def pair_udp(pool: JourneyBatch, is_group: Mask, roles: Roles) -> Pairing:
    content = pool.journeys.content
    chosen = (content.protocol == UDP) & (content.flags == 0) & ~is_group.take(content.dst)
    chosen &= ~pool.journeys.is_parsed
    rows, content = np.flatnonzero(chosen), content[chosen]
    conversation, firsts = distinct_by_hash(content.flow >> 1)
    openers, count = content[firsts], len(firsts)
    is_opposite = content.flow != openers.flow[conversation]
    tokens = _find_tokens(content, conversation, is_opposite, count)
    opener_asks = roles.client_flows(openers, tokens.evidence) == openers.flow
    is_reply = is_opposite == opener_asks[conversation]
    asked, replied = tally(conversation, is_reply, count)
    in_bursts = ~tokens.are_echoed & (replied >= _BURST_RATIO * asked)
    found = _find_answers(pool, Datagrams(rows, tokens.queue, is_reply), in_bursts[conversation])

    conversation_of = np.empty(len(pool.journeys), np.int64)
    conversation_of[rows] = conversation
    asking = conversation_of[found.requests]
    doubted = np.bincount(conversation_of[found.doubtful], minlength=count)
    met = doubted + np.bincount(asking[found.replies != NONE], minlength=count)
    # Packets in both directions are no sign of requests, unless most of them pair up.
    converses = (met > 0) & (tokens.are_echoed | (2 * met >= asked))
    is_served = roles.answering(service_keys(openers, opener_asks), converses)
    is_request = (converses | (is_served & (replied == 0)))[asking]
    replies = np.where(converses[asking], found.replies, NONE)
    extras, owners = _rest_of_replies(found, replies, in_bursts[conversation_of[found.extras]])
    last_replies = replies.copy()
    np.maximum.at(last_replies, owners, extras)
    protocol = np.full(len(replies), PairedBy.UDP, np.int8)
    ends = found.requests, found.requests, replies, last_replies
    ids = pool.journeys.conclusions.exchange[found.requests]
    candidates = Candidates.unparsed(*ends, protocol, is_request, replies == NONE, ids)
    return Pairing(candidates, extras, owners, int(doubted[converses].sum()))


def _find_tokens(content: Content, conversation: Int64s, is_opposite: Mask, count: int) -> _Tokens:
    """Divide by token the conversations in which most of one side's come back from the other."""
    quieter_side = np.minimum(*tally(conversation, is_opposite, count))
    queue, are_echoed, evidence = conversation, np.zeros(count, np.bool_), np.zeros(count)
    for tokens in (content.fingerprint, content.lead):
        if (are_echoed | (quieter_side == 0)).all():
            break
        groups, firsts = distinct_by_hash(conversation, tokens)
        ours, theirs = tally(groups, is_opposite, len(firsts))
        owner = conversation[firsts]
        echoes = np.bincount(owner, np.minimum(ours, theirs) * (tokens[firsts] != 0), count)
        fits = ~are_echoed & (2 * echoes > quieter_side) & (np.bincount(owner) > 1)
        # Of a token that is seen just once each way, the first is the request. It takes two such.
        votes = ((ours == 1) & (theirs == 1)) * (0.5 - is_opposite[firsts])
        evidence += fits * np.trunc(np.bincount(owner, votes, count))
        queue = np.where(fits[conversation], groups + queue.max() + 1, queue)
        are_echoed |= fits
    return _Tokens(queue, are_echoed, evidence)


def _rest_of_replies(found: Answers, replies: Int64s, in_bursts: Mask) -> tuple[Int64s, Int64s]:
    """Return the extra datagrams that continue one of `replies`, and which one."""
    extras = found.extras[in_bursts]
    owners = find(found.continued[in_bursts], replies) if len(extras) else extras
    return extras[owners != NONE], owners[owners != NONE]

"""Pairing single packets: ICMP echoes and DNS by their ids, and other UDP by what it offers."""

from dataclasses import dataclass

import numpy as np

from tracekit.correlate.exchanges import candidates as kinds
from tracekit.correlate.exchanges.candidates import LONGEST_WAIT, Candidates, Pairing, Roles
from tracekit.correlate.journeys._grouping import order_by, running_max
from tracekit.correlate.journeys.assembly import Followed, Outcome
from tracekit.correlate.journeys.columns import NO_ROWS, NONE, Rows, grouped, marked
from tracekit.correlate.journeys.packets import ANSWERS, TCP, UDP, Content
from tracekit.correlate.journeys.queues import pair_in_order
from tracekit.model.arrays import Array, Int64s, Mask

# A conversation with this many replies for each request answers in several datagrams.
_BURST_RATIO = 1.5


@dataclass(frozen=True)
class _Messages(Rows):
    """A reply can only answer a request of its `queue`. Queues are numbered from 0."""

    row: Int64s
    queue: Int64s
    is_reply: Mask


@dataclass(frozen=True)
class _Answers:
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
    queues, _ = grouped(content.flow[rows] ^ is_reply, content.seq[rows])
    found = _answers(pool, _Messages(rows, queues, is_reply), np.zeros(len(rows), np.bool_))
    requests, replies = found.requests, found.replies
    protocol = np.where(content.protocol[requests] == UDP, kinds.DNS, kinds.ICMP).astype(np.int8)
    sure = np.ones(len(requests), np.bool_)
    candidates = Candidates(requests, requests, replies, replies, protocol, sure, replies == NONE)
    return Pairing(candidates, NO_ROWS, NO_ROWS, len(found.doubtful))


def pair_udp(pool: Followed, is_group: Mask, roles: Roles) -> Pairing:
    """Pair other UDP, by the start of the payload where replies repeat it, and else by order."""
    content = pool.journeys.content
    chosen = (content.protocol == UDP) & (content.flags == 0) & ~is_group.take(content.dst)
    rows, content = np.flatnonzero(chosen), content[chosen]
    conversation, firsts = grouped(content.flow >> 1)
    openers = content[firsts]
    is_opposite = content.flow != openers.flow[conversation]
    queues, has_tokens, evidence = _queues(content, conversation, is_opposite)
    opener_asks = roles.client_flows(openers, evidence) == openers.flow
    is_reply = is_opposite == opener_asks[conversation]
    asked, replied = _tally(conversation, is_reply, len(firsts))
    in_bursts = ~has_tokens & (replied >= _BURST_RATIO * asked)
    found = _answers(pool, _Messages(rows, queues, is_reply), in_bursts[conversation])

    conversation_of = np.empty(len(pool.journeys), np.int64)
    conversation_of[rows] = conversation
    asking, answered = conversation_of[found.requests], found.replies != NONE
    # Packets in both directions are no sign of requests, unless most of them pair up.
    paired = np.bincount(asking[answered], minlength=len(firsts))
    doubted = np.bincount(conversation_of[found.doubtful], minlength=len(firsts))
    converses = (paired + doubted > 0) & (has_tokens | (2 * (paired + doubted) >= asked))
    is_served = roles.answering(kinds.service_keys(openers, opener_asks), converses)
    replies = np.where(converses[asking], found.replies, NONE)
    is_request = (converses | (is_served & (replied == 0)))[asking]

    owner_of = np.full(len(pool.journeys) + 1, NONE)
    owner_of[replies] = np.arange(len(replies))
    continues = (owner_of[found.continued] != NONE) & ~has_tokens[conversation_of[found.extras]]
    extras, owners = found.extras[continues], owner_of[found.continued[continues]]
    last_replies = replies.copy()
    np.maximum.at(last_replies, owners, extras)
    protocol = np.full(len(replies), kinds.UDP, np.int8)
    candidates = Candidates(
        found.requests, found.requests, replies, last_replies, protocol, is_request, replies == NONE
    )
    return Pairing(candidates, extras, owners, int(doubted[converses].sum()))


def _tally(groups: Int64s, is_second: Mask, count: int) -> tuple[Int64s, Int64s]:
    """Count in each group the rows of the first sort, and those of the second."""
    counts = np.bincount(2 * groups + is_second, minlength=2 * count)
    return counts[::2], counts[1::2]


def _queues(
    content: Content, conversation: Int64s, is_opposite: Mask
) -> tuple[Int64s, Mask, Array]:
    """Divide the conversations in which most of one side's tokens come back from the other.

    Also returns which conversations those are, and the evidence that each one's opener asks.
    """
    count = int(conversation.max(initial=NONE)) + 1
    rarer_side = np.minimum(*_tally(conversation, is_opposite, count))
    queues, has_tokens, evidence = conversation, np.zeros(count, np.bool_), np.zeros(count)
    for tokens in (content.fingerprint, content.lead):
        if (has_tokens | (rarer_side == 0)).all():
            break
        groups, firsts = grouped(conversation, tokens)
        ours, theirs = _tally(groups, is_opposite, len(firsts))
        echoes = np.minimum(ours, theirs) * (tokens[firsts] != 0)
        owner = conversation[firsts]
        fits = ~has_tokens & (2 * np.bincount(owner, echoes, count) > rarer_side)
        # Of a token that is seen just once each way, the first is the request.
        votes = ((ours == 1) & (theirs == 1)) * (0.5 - is_opposite[firsts])
        evidence += fits * np.trunc(np.bincount(owner, votes, count))
        queues = np.where(fits[conversation], groups + queues.max() + 1, queues)
        has_tokens |= fits & (np.bincount(owner, minlength=count) > 1)
        rarer_side = rarer_side * ~(fits & has_tokens)
    return queues, has_tokens, evidence


def _answers(pool: Followed, messages: _Messages, in_bursts: Mask) -> _Answers:
    """Pair messages as seen nearest the server, where the fewest are in flight."""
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
    asked, replied = _tally(messages.queue, messages.is_reply, count)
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
    return _Answers(
        requests, reply_of[requests], doubtful, messages.row[extras], messages.row[continued]
    )


def _extra_replies(messages: _Messages, allowed: Mask) -> tuple[Int64s, Int64s]:
    """Return the replies that follow another in their queue, and the first of each such run."""
    rows = np.flatnonzero(allowed)
    rows = rows[order_by(messages.queue[rows])]
    queue, is_reply = messages.queue[rows], messages.is_reply[rows]
    is_extra = np.zeros(len(rows), np.bool_)
    is_extra[1:] = is_reply[1:] & is_reply[:-1] & (queue[1:] == queue[:-1])
    return rows[is_extra], running_max(queue, np.where(is_extra, NONE, rows))[is_extra]

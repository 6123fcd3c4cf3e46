"""Pairing plain UDP: by the start of the payload where replies repeat it, and else by order."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, find
from tracekit.columns.rows import NONE
from tracekit.correlate.traffic import candidates as kinds
from tracekit.correlate.traffic.assembly import Followed
from tracekit.correlate.traffic.candidates import Candidates, Pairing, Roles
from tracekit.correlate.traffic.datagrams import Answers, Messages, find_answers, tally
from tracekit.correlate.traffic.packets import UDP, Content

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


def pair_udp(pool: Followed, is_group: Mask, roles: Roles) -> Pairing:
    content = pool.journeys.content
    chosen = (content.protocol == UDP) & (content.flags == 0) & ~is_group.take(content.dst)
    rows, content = np.flatnonzero(chosen), content[chosen]
    conversation, firsts = distinct_by_hash(content.flow >> 1)
    openers, count = content[firsts], len(firsts)
    is_opposite = content.flow != openers.flow[conversation]
    tokens = _find_tokens(content, conversation, is_opposite, count)
    opener_asks = roles.client_flows(openers, tokens.evidence) == openers.flow
    is_reply = is_opposite == opener_asks[conversation]
    asked, replied = tally(conversation, is_reply, count)
    in_bursts = ~tokens.are_echoed & (replied >= _BURST_RATIO * asked)
    found = find_answers(pool, Messages(rows, tokens.queue, is_reply), in_bursts[conversation])

    conversation_of = np.empty(len(pool.journeys), np.int64)
    conversation_of[rows] = conversation
    asking = conversation_of[found.requests]
    doubted = np.bincount(conversation_of[found.doubtful], minlength=count)
    met = doubted + np.bincount(asking[found.replies != NONE], minlength=count)
    # Packets in both directions are no sign of requests, unless most of them pair up.
    converses = (met > 0) & (tokens.are_echoed | (2 * met >= asked))
    is_served = roles.answering(kinds.service_keys(openers, opener_asks), converses)
    is_request = (converses | (is_served & (replied == 0)))[asking]
    replies = np.where(converses[asking], found.replies, NONE)
    extras, owners = _rest_of_replies(found, replies, in_bursts[conversation_of[found.extras]])
    last_replies = replies.copy()
    np.maximum.at(last_replies, owners, extras)
    protocol = np.full(len(replies), kinds.UDP, np.int8)
    candidates = Candidates(
        found.requests, found.requests, replies, last_replies, protocol, is_request, replies == NONE
    )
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

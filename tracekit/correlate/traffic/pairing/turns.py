"""Pairing TCP that was not parsed: a reply is the server's data that acknowledges the client's."""

from dataclasses import replace

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, highest, lowest
from tracekit.columns.rows import NEVER, NONE, changes, marked, run_numbers
from tracekit.correlate.traffic.journeys import JourneyBatch, Outcome
from tracekit.correlate.traffic.packets import ACK, FIN, PSH, RST, SYN, TCP, Content, has_mark
from tracekit.correlate.traffic.pairing.candidates import (
    Candidates,
    PairedBy,
    Pairing,
    Roles,
    service_keys,
)
from tracekit.correlate.traffic.tcp import Segments, segments
from tracekit.model.catalog.network import Mark


def pair_tcp(pool: JourneyBatch, roles: Roles) -> Pairing:
    journeys, content = pool.journeys, pool.journeys.content
    carries = (content.length > 0) & ~has_mark(journeys.marks, Mark.PROBE | Mark.ASIDE)
    matters = (carries | (content.flags & (SYN | FIN | RST) != 0)) & ~journeys.is_parsed
    found = segments(content, np.flatnonzero((content.protocol == TCP) & matters))
    firsts = np.flatnonzero(changes(found.connection))
    openers = content[found.rows[firsts]]
    clients = roles.client_flows(openers, _handshake_evidence(openers))
    from_client = content.flow[found.rows] == clients[found.connection]
    is_copy = np.where(
        from_client, journeys.doubtful_origin[found.rows], journeys.doubtful_fate[found.rows]
    )
    has_data = carries[found.rows] & ~is_copy
    is_fresh = has_data & ~has_mark(journeys.marks[found.rows], Mark.SEEN)

    requests, replies = (
        np.flatnonzero(is_fresh & from_client),
        np.flatnonzero(is_fresh & ~from_client),
    )
    acked = _pipelined_acks(found, content.flags[found.rows] & PSH != 0, requests, replies)
    owner, heads, is_doubtful = _divide(replace(found, acked=acked), requests, replies)
    count = len(heads)
    _adopt_resent(found, owner, is_fresh, has_data & ~is_fresh)
    members = np.flatnonzero(owner != NONE)
    rows, owners, asks = found.rows[members], owner[members], from_client[members]
    first_reply = lowest(owners[~asks], rows[~asks], count)
    first_reply[first_reply == NEVER] = NONE
    last_request, last_reply = _last_segments(pool, rows, owners, asks, count)

    connection = found.connection[heads]
    has_answered = marked(len(firsts), connection[first_reply != NONE])
    services = service_keys(openers, clients == openers.flow)
    is_request = roles.answering(services, has_answered)[connection] & ~is_doubtful
    flags = content.flags[found.rows]
    ended = found.connection[(flags & RST != 0) | ((flags & FIN != 0) & ~from_client)]
    is_latest = heads == highest(connection, heads, len(firsts))[connection]
    candidates = Candidates.unparsed(
        found.rows[heads],
        last_request,
        first_reply,
        last_reply,
        np.full(count, PairedBy.TCP, np.int8),
        is_request,
        (is_latest | (first_reply == NONE))
        & ~marked(len(firsts), ended)[connection]
        & ~is_doubtful,
        journeys.conclusions.exchange[found.rows[heads]],
    )
    return Pairing(candidates, rows, owners, int(is_doubtful.sum()))


def _handshake_evidence(openers: Content) -> Array:
    return np.where(openers.flags & SYN, np.where(openers.flags & ACK, -1, 1), 0)


def _divide(found: Segments, requests: Int64s, replies: Int64s) -> tuple[Int64s, Int64s, Mask]:
    """Divide fresh segments into exchanges. Return each one's, and each exchange's first.

    A request is the client's data that one reply acknowledges, and that was sent with no data from
    the server arriving in between. Of several such before one reply, all but the last are in doubt.
    """
    replies = replies[found.acked[replies] != NONE]
    marks, examples = np.unique(found.acked[replies], return_index=True)
    mark = np.searchsorted(marks, found.end[requests])
    connections = np.append(found.connection[replies[examples]], NONE)
    mark[connections[mark] != found.connection[requests]] = NONE
    exchange, firsts = distinct_by_hash(found.connection[requests], mark, found.acked[requests])
    mark = mark[firsts]
    answered = np.flatnonzero(mark != NONE)
    exchange_of_mark = highest(mark[answered], answered, len(marks))
    owner = np.full(len(found.rows), NONE)
    owner[requests] = exchange
    owner[replies] = exchange_of_mark[np.searchsorted(marks, found.acked[replies])]
    is_doubtful = marked(len(firsts), answered[exchange_of_mark[mark[answered]] != answered])
    return owner, requests[firsts], is_doubtful


def _adopt_resent(found: Segments, owner: Int64s, is_fresh: Mask, is_resent: Mask) -> None:
    """A resent segment may acknowledge more than its original did, so it goes by its bytes."""
    resent, fresh = np.flatnonzero(is_resent), np.flatnonzero(is_fresh)
    if len(resent) and len(fresh):
        fresh = fresh[np.argsort(found.start[fresh], kind="stable")]
        original = fresh[np.searchsorted(found.start[fresh], found.start[resent], "right") - 1]
        fits = found.stream[original] == found.stream[resent]
        fits &= found.start[original] <= found.start[resent]
        owner[resent[fits]] = owner[original[fits]]


def _last_segments(
    pool: JourneyBatch, rows: Int64s, owners: Int64s, asks: Mask, count: int
) -> tuple[Int64s, Int64s]:
    """Choose the segments that complete each request and each reply: the last to get through.

    A segment whose bytes had passed counts only if the receiver lacked them.
    """
    journeys = pool.journeys
    messages = 2 * owners + ~asks
    is_dropped = journeys.conclusions.outcome[rows] == Outcome.DROPPED
    suffered = marked(2 * count, messages[is_dropped])
    marks = journeys.marks[rows]
    is_needed = ~has_mark(marks, Mark.SEEN) | has_mark(marks, Mark.REPAIR)
    counts = ~is_dropped & (suffered[messages] | is_needed)
    # Of a message that never got through, the latest attempt stands.
    last = highest(messages[counts], rows[counts], 2 * count)
    last = np.where(last == NONE, highest(messages, rows, 2 * count), last)
    return last[::2], last[1::2]


# Every path carries a segment this long, so a longer one may have been cut from a larger message.
_LONGEST_REQUEST = 1200
_SIZE_RATIO = 1.25


def _pipelined_acks(found: Segments, is_pushed: Mask, requests: Int64s, replies: Int64s) -> Int64s:
    """Return `found.acked`, with each reply to a pipelining client acknowledging only its request.

    Without the payload this asks for much: that all the client's segments are small, pushed and of
    about one size, and that the server pushes just as often, each time after one more of them.
    """
    count = int(found.connection[-1]) + 1 if len(found.rows) else 0
    asking, answering = found.connection[requests], found.connection[replies]
    sizes = found.end[requests] - found.start[requests]
    longest = highest(asking, sizes, count)
    asked = np.bincount(asking, minlength=count)
    fits = (longest <= _LONGEST_REQUEST) & (longest <= _SIZE_RATIO * lowest(asking, sizes, count))
    fits &= ~marked(count, asking[~is_pushed[requests]])

    opens_reply = changes(answering) | np.roll(is_pushed[replies], 1)
    replied = np.bincount(answering[opens_reply], minlength=count)
    fits &= replied == asked
    # How many more requests than replies the connections before each one have.
    surplus = np.cumsum(asked - replied) - (asked - replied)
    chosen = fits[answering]
    replies, answering = replies[chosen], answering[chosen]
    own_ends = found.end[requests[run_numbers(opens_reply)[chosen] + surplus[answering]]]
    fits &= ~marked(count, answering[found.acked[replies] < own_ends])
    acked = found.acked.copy()
    acked[replies[fits[answering]]] = own_ends[fits[answering]]
    return acked

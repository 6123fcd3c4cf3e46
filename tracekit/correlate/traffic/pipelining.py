"""Recognising a TCP client that sends its next request before the last is answered.

Its replies acknowledge later requests than their own. Only the payload could prove that a segment
is a request of its own, so this asks for much: that all the client's segments are small, pushed and
of about one size, and that the server pushes just as often, each time after one more of them.
"""

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.groups import highest, lowest
from tracekit.columns.rows import changes, marked, run_numbers
from tracekit.correlate.traffic.sequences import Segments

# Every path carries a segment this long, so a longer one may have been cut from a larger message.
_LONGEST_REQUEST = 1200
_SIZE_RATIO = 1.25


def pipelined_acks(found: Segments, is_pushed: Mask, requests: Int64s, replies: Int64s) -> Int64s:
    """Return `found.acked`, with each reply of such a connection acknowledging only its request."""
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

"""A server that waited for a call to another service, or for the connection that one had.

`with_callees` then replaces that time with the call's own waits, which name the root cause.
"""

import numpy as np

from tracekit.columns.arrow import is_in, to_numpy
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import State
from tracekit.correlate.waits.callees import CallRows, critical_calls
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts

NEEDS = ("_calls",)

# In these states a request's thread is not waiting for a connection.
_BUSY = (State.RUNNING, State.RUNNABLE, State.UNINTERRUPTIBLE)


def claim(parts: Parts, context: Context) -> Claim:
    calls = context.scheduling.read(CallRows, "_calls")
    parts = parts[is_in(context.hops["kind"], "turn", "request_rest", "reply_rest")[parts.hop]]
    exchanges = to_numpy(context.hops["exchange"])
    parts, rows = parts.cut(critical_calls(calls), exchanges[parts.hop])
    if context.index.tables.has_rows("_pool_waits"):
        ahead = context.scheduling.read(CallRows, "_pool_waits")
        state = context.scheduling.threads.state[parts.thread]
        is_idle = (rows == NONE) & ((parts.thread != parts.waiter) | ~np.isin(state, _BUSY))
        waiters = np.where(is_idle, exchanges[parts.hop], NONE)
        parts, others, rows = parts.cut_with(rows, critical_calls(ahead), waiters)
        rows = np.where(others == NONE, rows, len(calls) + others)
        calls = CallRows.joined([calls, ahead])
    call = calls[rows[rows != NONE]]
    labels: Labels = {
        "kind": KIND["backend"],
        "reason": np.where(call.is_inferred, REASON["inferred"], NONE),
        "_holder": call.callee,
        "_call": call.exchange,
    }
    return Claim(parts[rows != NONE], labels)

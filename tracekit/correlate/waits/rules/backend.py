"""A server that waited for a call to another service.

`with_callees` then replaces that time with the call's own waits, which name the root cause.
"""

import numpy as np

from tracekit.columns.arrow import is_in, to_numpy
from tracekit.columns.rows import NONE
from tracekit.correlate.waits.callees import CallRows, critical_calls
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts

NEEDS = ("_calls",)


def claim(parts: Parts, context: Context) -> Claim:
    calls = context.scheduling.read(CallRows, "_calls")
    parts = parts[is_in(context.hops["kind"], "turn", "request_rest", "reply_rest")[parts.hop]]
    parts, rows = parts.cut(critical_calls(calls), to_numpy(context.hops["exchange"])[parts.hop])
    call = calls[rows[rows != NONE]]
    labels: Labels = {
        "kind": KIND["backend"],
        "reason": np.where(call.is_inferred, REASON["inferred"], NONE),
        "_holder": call.callee,
        "_call": call.exchange,
    }
    return Claim(parts[rows != NONE], labels)

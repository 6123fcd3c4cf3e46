"""Time in which data flowed as fast as the path and congestion control let it."""

from tracekit.correlate.waits.parts import Claim, Context, Parts
from tracekit.correlate.waits.rules.tcp import claim_stalls

NEEDS = ("_tcp_stalls",)


def claim(parts: Parts, context: Context) -> Claim:
    return claim_stalls(parts, context, "transfer", "unexplained")

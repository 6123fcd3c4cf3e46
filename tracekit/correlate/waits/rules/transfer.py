"""Time in which data flowed as fast as the path and congestion control let it."""

from tracekit.correlate.waits.parts import Claim, Context, Parts
from tracekit.correlate.waits.rules.tcp import claim_stalls

NEEDS = ("_tcp_stalls",)

_FLOWING = {
    "round_trip": ("transfer", "round_trip", "round_trip"),
    "bandwidth": ("transfer", "bandwidth", "bandwidth"),
    "late_ack": ("unexplained", "late_ack", "late_ack"),
    "no_handshake": ("unexplained", "no_handshake", "no_handshake"),
}


def claim(parts: Parts, context: Context) -> Claim:
    return claim_stalls(parts, context, _FLOWING)

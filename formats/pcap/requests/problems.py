"""The limits on what is held while requests are rebuilt, and everything that can be reported."""

from tracekit.model.diagnostics import Problem

# Beyond this, the connection that has been idle longest is forgotten.
MAX_CONNECTIONS = 1 << 16
# Beyond either, the missing bytes that a stream waits for are given up.
MAX_HELD_BYTES = 4 << 20
MAX_HELD_PIECES = 4096
# A longer head counts as cut off there.
MAX_HEAD_BYTES = 64 << 10
# Beyond these, the oldest request counts as unanswered: on one connection, and for all of DNS.
MAX_PIPELINED = 1024
MAX_OPEN_QUERIES = 1 << 16

TIMING_ONLY = Problem(
    "requests_timing_only",
    "info",
    "{count} requests are in TLS or HTTP/2, so their spans have timing only: no path, status or "
    "trace id. Add the services' own span files for those",
)
CUT_HEADS = Problem(
    "requests_heads_cut",
    "warning",
    "{count} HTTP requests have headers that were not captured whole, or that pass the head size "
    f"limit of {MAX_HEAD_BYTES >> 10} KiB; their spans may lack a path or trace id. A snap length "
    "(-s) of 1500 usually holds them",
)
GAPS = Problem(
    "requests_stream_gaps",
    "warning",
    "the capture missed {count} stretches of the TCP streams that requests are rebuilt from; spans "
    "there may be missing or end early. Record with a larger buffer (-B)",
)
STRAY_REPLIES = Problem(
    "requests_not_captured",
    "info",
    "{count} HTTP or DNS replies answer a request that is not in the capture, and have no span",
)
FORGOTTEN = Problem(
    "requests_forgotten",
    "warning",
    f"{{count}} requests were still open at the limit of {MAX_CONNECTIONS} connections or DNS "
    f"queries, or of {MAX_PIPELINED} requests on one connection; their spans have no end",
)

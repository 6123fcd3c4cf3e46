"""Everything that can be reported while requests are rebuilt."""

from tracekit.formats.pcap.limits import MAX_CONNECTIONS, MAX_HEAD_BYTES, MAX_PIPELINED
from tracekit.model.diagnostics import Problem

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

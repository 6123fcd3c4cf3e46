"""Everything that can be reported while requests are rebuilt."""

from tracekit.formats.pcap.limits import MAX_CONNECTIONS, MAX_HEAD_BYTES, MAX_PIPELINED
from tracekit.model.diagnostics import Problem

TIMING_ONLY = Problem(
    "requests_timing_only",
    "info",
    "{count} requests are in TLS, or on a connection that named them before the capture began, so "
    "their spans have timing but no name. Add the services' own span files, or start the capture "
    "before the clients connect",
)
CUT_HEADS = Problem(
    "requests_heads_cut",
    "warning",
    "{count} HTTP requests have headers that were not captured whole, or that pass the head size "
    f"limit of {MAX_HEAD_BYTES >> 10} KiB; their spans may lack a path or trace id. To keep them, "
    "give tcpdump `-s 1500`, or the recording script `-w`",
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
    "{count} replies answer a request that is not in the capture, and have no span",
)
CUT_REPLIES = Problem(
    "requests_replies_cut",
    "warning",
    "{count} database or HTTP/2 replies were not captured whole. Each is taken to end with the "
    "bytes that follow it, or has no end, and an error in it may be missed. To keep them, give "
    "tcpdump `-s 0`, or the recording script `-w`",
)
UNREADABLE = Problem(
    "requests_unreadable",
    "info",
    "{count} database connections are compressed or use GSSAPI encryption, so their requests have "
    "no spans",
)
FORGOTTEN = Problem(
    "requests_forgotten",
    "warning",
    f"{{count}} requests were still open at the limit of {MAX_CONNECTIONS} connections or DNS "
    f"queries, or of {MAX_PIPELINED} requests on one connection; their spans have no end",
)

"""Tables of request traces."""

from tracekit.model.catalog.network import SEGMENT
from tracekit.model.schema import (
    BOOL,
    INSTANT,
    INT32,
    INT64,
    INTERVAL,
    ORIGIN,
    TEXT,
    Column,
    Table,
)

# Both are in the order of OTLP's numbers, in which the kinds start at 1.
# The first scope of an OTLP file that we write has this attribute, so that it is known as ours.
EXPORT_MARK = "tracekit.export"

SPAN_KINDS = {
    "internal": "work inside a service",
    "server": "handling a request",
    "client": "making a request and awaiting its reply",
    "producer": "sending a message, which may be handled later",
    "consumer": "handling such a message",
}
SPAN_STATUSES = {
    "unset": "nothing says how",
    "ok": "it succeeded",
    "error": "it failed",
}

# OTLP has no way to leave out an end, so a span without one is written with this attribute.
UNFINISHED_ATTRIBUTE = "tracekit.unfinished"

# A part of a path that is a number, a UUID or a long run of hex digits. In the name of an endpoint
# it becomes `{id}`. Ids that follow each other share a slash, so it takes two passes.
PATH_ID = r"/([0-9]+|[0-9a-fA-F-]{16,})(/|$)"

SPANS = Table(
    "spans",
    "a span as a file reports it, or the client's or the server's side of a request in a pcap",
    (
        *INTERVAL,
        Column("trace_id", TEXT, "32 lower-case hex digits, or 16 if the upper 64 bits are zero"),
        Column(
            "span_id",
            TEXT,
            "16 lower-case hex digits. Not unique: the two sides of a Zipkin call share one, and "
            "so do the parts of a span that was reported in parts",
        ),
        Column("parent_id", TEXT, "Its parent's `span_id`"),
        Column("service", TEXT, "The service that did the work"),
        Column("name", TEXT, "The operation"),
        Column("kind", TEXT, "Its role", SPAN_KINDS),
        Column("status", TEXT, "How it ended", SPAN_STATUSES),
        Column("status_message", TEXT, "What went wrong"),
        Column("attributes", TEXT, "Its attributes or tags, as a JSON object"),
        Column(
            "events",
            TEXT,
            "Its events, logs or annotations: a JSON array of `name`, `attributes` and `offset_ns` "
            "from its start, or `unix_ns` if it has no start",
        ),
        Column(
            "links",
            TEXT,
            "Related spans other than its parent: a JSON array of `trace_id`, `span_id` and "
            "`attributes`",
        ),
        Column("resource", TEXT, "The attributes of the process that made it, as a JSON object"),
        Column("exchange", INT64, "The exchange that carried its request"),
        Column("connection", INT64, "That exchange's connection"),
        Column("_scope", TEXT, "The instrumentation's `name`, `version` and `attributes`, as JSON"),
        Column("_trace_state", TEXT, "The W3C trace state"),
        Column("_shared", BOOL, "Zipkin marks it as a server's span with its client's id"),
        Column("_clock", TEXT, "Of a span from a file: its clock's name, after `source` and `#`"),
        *ORIGIN,
    ),
)

APPLICATIONS = {
    "HTTP/1": "HTTP/0.9 to 1.1",
    "HTTP/2": "HTTP/2 in clear text",
    "gRPC": "gRPC in clear text",
    "TLS": "anything inside TLS",
    "QUIC": "anything inside QUIC",
    "DNS": "DNS over UDP or TCP",
    "Redis": "RESP, the protocol of Redis",
    "PostgreSQL": "version 3 of PostgreSQL's protocol",
    "MySQL": "the protocol of MySQL and MariaDB",
}
_APPLICATION = Column("application", TEXT, "What is spoken", APPLICATIONS)
_ROUTE = (
    Column("src", TEXT, "The client's address, inside any tunnel"),
    Column("dst", TEXT, "The server's address"),
    Column("src_port", INT32, "The client's port"),
    Column("dst_port", INT32, "The server's port"),
    SEGMENT,
)

REQUESTS = Table(
    "_requests",
    "a request in one pcap, from its first byte to its reply's last. It holds no payload",
    (
        *INTERVAL,
        Column("frame", INT64, "The packet with its first byte"),
        Column(
            "identity",
            INT64,
            "The same in every capture, even behind NAT: that byte's sequence number and the "
            "server's, or the DNS id and a checksum of the question",
        ),
        Column(
            "protocol",
            TEXT,
            "How it was read",
            {
                "HTTP": "HTTP/1.0 or 1.1",
                "DNS": "DNS over UDP or TCP",
                "HTTP/2": "a stream of cleartext HTTP/2, which may be a gRPC call",
                "TLS": "the client's bytes, and the server's that follow them",
                **{name: APPLICATIONS[name] for name in ("Redis", "PostgreSQL", "MySQL")},
            },
        ),
        *_ROUTE,
        Column(
            "method",
            TEXT,
            "The HTTP method, the DNS query's type, a database's command, or `handshake` in TLS",
        ),
        Column("target", TEXT, "The path without parameters or query, or the name asked for"),
        Column("host", TEXT, "The server's name: from a header, with any port; or from TLS or DNS"),
        Column("code", INT32, "The HTTP status or the DNS response code"),
        Column("trace_id", TEXT, "The trace that a header names"),
        Column("span_id", TEXT, "The client span that it names"),
        Column("parent_id", TEXT, "That span's parent"),
        _APPLICATION,
        Column("name", TEXT, "The name of its spans. A `TLS handshake` is no request"),
        Column("error", BOOL, "It failed, by its protocol's rule; null if nothing says"),
        Column("status", TEXT, "The `grpc-status`, a database's error code, or why it was reset"),
        Column("multiplexed", BOOL, "Its connection's replies need not come in order"),
        Column("expects_reply", BOOL, "A reply is due, and the capture would have shown it"),
        Column("sent_frame", INT64, "The request's last packet"),
        Column("raw_sent", INT64, "That packet's raw time"),
        Column("reply_frame", INT64, "The reply's first packet"),
        Column("raw_reply", INT64, "That packet's raw time"),
        Column("end_frame", INT64, "The reply's last packet, or the reset of its stream"),
        *ORIGIN,
    ),
)

CONVERSATIONS = Table(
    "_conversations",
    "a connection in one pcap, at the packet by which its protocol was recognised",
    (
        *INSTANT,
        Column("frame", INT64, "That packet"),
        *_ROUTE,
        _APPLICATION,
        Column("server_name", TEXT, "The name in the TLS ClientHello"),
        Column("alpn", TEXT, "The protocol that the server chose, which TLS 1.3 hides"),
        Column("alpn_offered", TEXT, "Those that the client offered, joined by commas"),
        Column("tls_version", TEXT, "The version that the server chose, such as `1.3`"),
        Column("raw_hello", INT64, "The raw time of the ClientHello's first packet"),
        Column("raw_secured", INT64, "The raw time at which the TLS handshake was finished"),
        Column("lost_frame", INT64, "The packet from which its requests could not be read"),
        *ORIGIN,
    ),
)

DNS_ANSWERS = Table(
    "_dns_answers",
    "an address in a DNS reply, from the client's first query for it to that reply",
    (
        *INTERVAL,
        Column("src", TEXT, "The client's address"),
        Column("dst", TEXT, "The resolver's address"),
        SEGMENT,
        Column("name", TEXT, "The name asked for"),
        Column("address", TEXT, "The address given"),
        *ORIGIN,
    ),
)

REPORTED_EXCHANGES = Table(
    "_reported_exchanges",
    "a span from a file whose request a capture holds too",
    (
        Column("trace_id", TEXT, "Its trace"),
        Column("span_id", TEXT, "Its id"),
        Column("exchange", INT64, "The exchange that carried the request"),
        Column("connection", INT64, "That exchange's connection"),
    ),
)

TABLES = (SPANS, REQUESTS, CONVERSATIONS, DNS_ANSWERS, REPORTED_EXCHANGES)

"""Tables derived by following packets across capture points."""

from tracekit.model.schema import BOOL, DUR, INT32, INT64, SOURCE, TEXT, TS, Column, Table

JOURNEY = Column("journey", INT64, "The journey's id")
EXCHANGE = Column("exchange", INT64, "The exchange's id")
ENDPOINTS = (
    Column("src", TEXT, "The sender's address, as first seen and inside any tunnel"),
    Column("dst", TEXT, "The receiver's address"),
    Column("src_port", INT32, "The sender's port"),
    Column("dst_port", INT32, "The receiver's port"),
)

POINTS = Table(
    "points",
    "a place where packets were seen",
    (
        Column(
            "point",
            TEXT,
            "Its name: `machine/interface`, or the interface alone in dom0 or a lone machine",
        ),
        Column("machine", TEXT, "The machine that it is in"),
        Column("interface", TEXT, "The interface; null for a socket"),
        Column(
            "layer",
            TEXT,
            "The layer of the stack, judged by the interface's name and its machine",
            {
                "socket": "a program read the packet",
                "frontend": "a Xen guest's interface",
                "backend": "the host's end of a guest's interface",
                "bridge": "a bridge",
                "veth": "one end of a virtual cable",
                "tunnel": "a tunnel's interface",
                "loopback": "the loopback interface",
                "device": "any other interface",
            },
        ),
        Column("_captured", BOOL, "A pcap was taken here; otherwise only tracepoints saw it"),
        Column("_device", TEXT, "The kernel's name for a captured interface, if tracepoints tell"),
    ),
)

JOURNEYS = Table(
    "journeys",
    "an IP packet across points; a segment split or merged by offload is one journey",
    (
        Column("journey", INT64, "Its id, from 1, ascending with `ts`"),
        TS,
        Column("dur", INT64, "From its first sighting to its last, in ns"),
        Column("protocol", TEXT, "As in `packets`"),
        *ENDPOINTS,
        Column(
            "outcome",
            TEXT,
            "How it ended",
            {
                "delivered": "it reached the last point on its way",
                "dropped": "a later point was recording and did not see it, or not all of it",
                "unknown": "the captures do not say",
            },
        ),
        Column("drop_reason", TEXT, "Of a drop: the kernel's reason, if `kfree_skb` gave one"),
        Column("retransmission", BOOL, "It is a TCP segment that was sent again"),
        Column("_exchange", INT64, "The exchange whose request or reply it carries a part of"),
        Column("_points", INT32, "How many points saw it"),
        Column("_first_point", TEXT, "The first of them"),
        Column("_last_point", TEXT, "The last of them; of a drop, the last to see all of it"),
        Column("_missed_point", TEXT, "Of a drop: the first point that should have seen it"),
    ),
)

SIGHTINGS = Table(
    "sightings",
    "a journey, or a piece of it, at a point; in order of journey, then along its way",
    (
        JOURNEY,
        Column("point", TEXT, "Where it was seen"),
        TS,
        SOURCE,
        Column("frame", INT64, "Its `frame` in `packets`; null if only a tracepoint saw it"),
    ),
)


def _hop_end(end: str, verb: str) -> tuple[Column, ...]:
    return (
        Column(f"_{end}_machine", TEXT, f"The machine that has the packet as the hop {verb}"),
        Column(f"_{end}_cpu", INT32, "Its CPU that handled the packet, if a tracepoint tells"),
        Column(f"_{end}_tid", INT32, "The thread that ran there; on receipt, often a bystander"),
    )


HOPS = Table(
    "hops",
    "a step of a journey, or the time between two. The hops of an exchange, or of a journey "
    "outside any, are consecutive rows, and those of an exchange tile its `dur` exactly",
    (
        Column("journey", INT64, "The journey that took the step; null between journeys"),
        Column("exchange", INT64, "The answered exchange whose `dur` it is a part of"),
        Column("hop", INT32, "Its number, from 0, in its exchange or else in its journey"),
        TS,
        DUR,
        Column(
            "kind",
            TEXT,
            "Which part of the exchange it is; null outside any",
            {
                "request_rest": "from the first segment of a long request to its last",
                "request": "the way in, of the request's last segment",
                "turn": "the server's turn: from the request's last point to the reply's first",
                "reply_rest": "from the first segment of a long reply to its last",
                "reply": "the way out, of the reply's last segment",
            },
        ),
        Column("from_point", TEXT, "Where it starts"),
        Column("to_point", TEXT, "Where it ends"),
        Column("error_ns", INT64, "The bound on the clock error in `dur`; null if it is unbounded"),
        *_hop_end("from", "starts"),
        *_hop_end("to", "ends"),
        Column(
            "_handover_ts",
            INT64,
            "Of a hop between machines: when the first freed its buffer, if inside the hop",
        ),
        Column("_queued_ts", INT64, "When the packet joined the queue of `to_point`'s device"),
        Column("_connection", INT64, "Of a hop that ends as an end sends: the connection there"),
        Column("_protocol", TEXT, "That of its exchange"),
        Column("_path_ns", INT64, "Of a turn: the round trip from its point to the server"),
    ),
)

EXCHANGES = Table(
    "exchanges",
    "a request and its reply, timed in the pcap nearest the client",
    (
        Column("exchange", INT64, "Its id, from 1, ascending with `ts`"),
        TS,
        Column("dur", INT64, "To the reply's last byte, in ns; null if none was seen"),
        Column("first_byte_dur", INT64, "To the reply's first byte, in ns"),
        Column(
            "protocol",
            TEXT,
            "How the two were paired",
            {
                "ICMP": "an ICMP or ICMPv6 echo, by its id and sequence number",
                "DNS": "DNS over UDP, by its id",
                "UDP": "by the start of the payload where replies repeat it, else by order",
                "TCP": "as parsed; else the client's bytes, and the server's that acknowledge them",
            },
        ),
        *ENDPOINTS,
        Column("request_journey", INT64, "The journey of the request's first segment"),
        Column("reply_journey", INT64, "That of the reply's first segment, even if it was dropped"),
        Column("parent", INT64, "The exchange that its client was serving, if only one fits"),
        Column("connection", INT64, "Its row in `connections`, in that pcap; null for ICMP"),
        Column("_endpoint", TEXT, "Of a parsed request: its name, with `{id}` for ids in a path"),
        Column(
            "_ends_in_repair", BOOL, "Its last packet repeats a part of the reply that was lost"
        ),
        Column("_error", BOOL, "Its reply is an error, by its protocol's rule"),
        Column("_given_up_ts", INT64, "When the client reset its stream, before any reply"),
        Column("_reply_bytes", INT64, "The size of a TCP reply, unless its end was sent again"),
        Column("_point", TEXT, "Where `ts` was taken"),
        Column("_server_point", TEXT, "The last point that saw the request"),
    ),
)

REQUEST_EXCHANGES = Table(
    "_request_exchanges",
    "a row of `_requests`, and the exchange that it is",
    (
        SOURCE,
        Column("frame", INT64, "As in `_requests`"),
        Column("identity", INT64, "Likewise"),
        EXCHANGE,
        Column("connection", INT64, "That exchange's connection"),
    ),
)

UNPAIRED = Table(
    "_unpaired",
    "the count of requests that are in no exchange, as nothing says which reply is whose",
    (Column("requests", INT64, "How many"),),
)

TABLES = (UNPAIRED, POINTS, JOURNEYS, SIGHTINGS, HOPS, EXCHANGES, REQUEST_EXCHANGES)

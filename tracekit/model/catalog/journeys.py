"""Tables derived by following packets across capture points."""

from tracekit.model.schema import DUR, INT32, INT64, SOURCE, TEXT, TS, Column, Table

JOURNEY = Column("journey", INT64, "The journey's id")
EXCHANGE = Column("exchange", INT64, "The exchange's id")
ENDPOINTS = (
    Column("src", TEXT, "The sender's address"),
    Column("dst", TEXT, "The receiver's address"),
    Column("src_port", INT32, "The sender's port"),
    Column("dst_port", INT32, "The receiver's port"),
)

POINTS = Table(
    "points",
    "a place where packets were seen",
    (
        Column("point", TEXT, "Its name"),
        Column("machine", TEXT, "The machine that it is in"),
        Column("interface", TEXT, "The interface"),
        Column("layer", TEXT, "The layer of the stack"),
    ),
)

JOURNEYS = Table(
    "journeys",
    "a packet across points; a segment split by offload is one journey",
    (
        JOURNEY,
        TS,
        DUR,
        *ENDPOINTS,
        Column(
            "outcome",
            TEXT,
            "How it ended",
            {
                "delivered": "it reached the last point on its way",
                "dropped": "a later point was recording and did not see it",
                "unknown": "the captures do not say",
            },
        ),
    ),
)

SIGHTINGS = Table(
    "sightings",
    "a journey, or a piece of it, at a point",
    (
        JOURNEY,
        Column("point", TEXT, "Where it was seen"),
        TS,
        SOURCE,
        Column("frame", INT64, "Its `frame` in `packets`"),
    ),
)

HOPS = Table(
    "hops",
    "a step of a journey, or the server's turn between two",
    (
        JOURNEY,
        EXCHANGE,
        Column("hop", INT32, "The step's number"),
        TS,
        DUR,
        Column("from_point", TEXT, "Where it starts"),
        Column("to_point", TEXT, "Where it ends"),
        Column("error_ns", INT64, "The bound on the clock error in `dur`"),
    ),
)

EXCHANGES = Table(
    "exchanges",
    "a request and its reply, timed nearest the client",
    (
        EXCHANGE,
        TS,
        Column("dur", INT64, "To the reply's last byte, in ns"),
        Column("first_byte_dur", INT64, "To the reply's first byte, in ns"),
        Column("protocol", TEXT, "How the two were paired"),
        *ENDPOINTS,
        Column("request_journey", INT64, "The request's journey"),
        Column("reply_journey", INT64, "The reply's journey"),
    ),
)

TABLES = (POINTS, JOURNEYS, SIGHTINGS, HOPS, EXCHANGES)

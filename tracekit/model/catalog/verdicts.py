"""The one explanation of each service, which every screen and report reads."""

from tracekit.model.schema import FLOAT, INT32, INT64, TEXT, Column, Table

# A delay is worth a verdict, or a finding, from this share of all the requests' time on.
WEIGHTY_SHARE = 0.05

CAUSES = {
    "healthy": "nothing worth acting on",
    "server": "the server's own work, or time at the server that the captures cannot break down",
    "backend": "waiting for another service",
    "cpu_contention": "a thread or vCPU waiting for a CPU",
    "throttled": "a cgroup's quota, or a Xen cap",
    "disk": "block I/O",
    "lock": "a lock, or a full pool of workers",
    "queueing": "a queue in a recorded machine's network stack",
    "network": "round trips, or bandwidth",
    "dns": "the lookup before a connection",
    "connect": "a handshake that was repeated or late",
    "loss": "waiting for retransmission",
    "zero_window": "a receiver that stopped reading",
    "window_limited": "a window too small for the path",
    "nagle": "a small write held back for a delayed ACK",
    "reset": "connections refused or reset",
    "no_reply": "requests never answered",
    "unknown": "the captures do not say",
}

VERDICTS = Table(
    "verdicts",
    "a service over the whole trace, and what its clients lost time to",
    (
        Column("rank", INT32, "From 1: problems first, front services before their backends"),
        Column("protocol", TEXT, "As in `exchanges`; null with only span files"),
        Column("dst", TEXT, "The server's address; with only span files, the service's name"),
        Column("dst_port", INT32, "Its port"),
        Column("exchanges", INT64, "How many requests it got"),
        Column("slow", INT64, "How many of those were slow"),
        Column(
            "unanswered", INT64, "How many failed without a reply; not those cut off or cancelled"
        ),
        Column("cause", TEXT, "What most of the lost time went to", CAUSES),
        Column("culprit", TEXT, "Who or what is behind the cause, where that is known"),
        Column("delay_ns", INT64, "The time that its clients lost; 0 if it is healthy"),
        Column("share", FLOAT, "The part of that time, from 0 to 1, that the cause accounts for"),
        Column("exchange", INT64, "The worst case"),
        Column("message", TEXT, "The verdict in a sentence, and its evidence"),
        Column("advice", TEXT, "What to try"),
        Column("_connection", INT64, "The worst case's connection"),
        Column("_trace_id", TEXT, "With only span files, the worst case's trace"),
    ),
)

TABLES = (VERDICTS,)

"""Tables derived by following each connection through one capture."""

from tracekit.model.catalog.network import CONNECTION
from tracekit.model.catalog.spans import APPLICATIONS
from tracekit.model.schema import BOOL, DUR, INT32, INT64, ORIGIN, SOURCE, TEXT, TS, Column, Table

OUTCOMES = {
    "open": "neither end was seen to close it",
    "closed": "an end closed it with a FIN",
    "reset": "an end aborted it with an RST",
    "refused": "the server answered its SYN with an RST",
    "unanswered": "nothing answered its SYN",
}

SYN_ADVICE = (
    "Look for what drops SYNs: a firewall, a full connection table, or a full accept queue on the "
    "server (`nstat -az TcpExtListenDrops`)."
)

CONNECTIONS = Table(
    "connections",
    "a TCP connection or a UDP conversation in one capture",
    (
        Column("connection", INT64, "Its id, from 1, ascending with `ts` in each capture"),
        TS,
        Column("dur", INT64, "From its first packet to its last, in ns"),
        Column("protocol", TEXT, "Its transport", {"TCP": "TCP", "UDP": "UDP"}),
        Column("application", TEXT, "What is spoken, where that was recognised", APPLICATIONS),
        Column("server_name", TEXT, "The name in the TLS hello, or that DNS gave for `dst`"),
        Column("src", TEXT, "The client's address. Without a handshake, the ports tell the client"),
        Column("src_port", INT32, "The client's port"),
        Column("dst", TEXT, "The server's address"),
        Column("dst_port", INT32, "The server's port"),
        Column("packets", INT64, "Its packets, both ways"),
        Column("client_bytes", INT64, "The client's payload, each byte once"),
        Column("server_bytes", INT64, "The server's payload, each byte once"),
        Column("rtt_ns", INT64, "The handshake's round trip: to the server, and to the client"),
        Column("dns_dur", INT64, "The lookup of `dst` just before it, with any retries, in ns"),
        Column("connect_dur", INT64, "From the first SYN to the handshake's last ACK, in ns"),
        Column("tls_dur", INT64, "From the ClientHello to the end of the TLS handshake, in ns"),
        Column("retransmissions", INT64, "Segments that were sent again, SYNs too, both ways"),
        Column("zero_windows", INT64, "Packets that offered a window of 0, both ways"),
        Column("resets", INT64, "RSTs, both ways"),
        Column("outcome", TEXT, "How a TCP connection ended, by its first FIN or RST", OUTCOMES),
        *ORIGIN,
        Column("_server_rtt_ns", INT64, "The least round trip from this point to the server"),
        Column("_client_rtt_ns", INT64, "And to the client. Both are null without a handshake"),
        Column("_server_ack_ns", INT64, "Without a handshake: the server's quickest ACK"),
        Column("_is_syn_repeated", BOOL, "Its SYN, or the answer, was sent again before it opened"),
        Column("_client_pause_ns", INT64, "How long the client took to start its second turn"),
        Column("_loss_ts", INT64, "When lost data was first made good"),
        Column("_replied_ts", INT64, "When the server last sent data"),
        Column("_undelivered_ns", INT64, "How long its replies queued beyond the capture point"),
        Column("_cut_short_ns", INT64, "If the server reset it in mid-reply: that request's time"),
        Column("_is_stuck", BOOL, "It ends with lost data that was never made good"),
        Column("_is_unheard", BOOL, "It ends with a request that was repeated, and had no ACK"),
        Column("_ended_ts", INT64, "The time of its first FIN or RST"),
        Column("_ended_by_client", BOOL, "The client sent that"),
        Column("_resolver", TEXT, "The resolver that its lookup asked first"),
        Column("_turns_from", INT64, "The frame before which only parsed requests are exchanges"),
    ),
)

# The order is that of the codes in `correlate/connections/_state.pxi`.
STALLS = {
    "round_trip": "the sender had sent all that congestion control allows, and awaited an ACK",
    "bandwidth": "data flowed as fast as the path takes it",
    "lost_beyond": "a segment passed the capture point, and had to be sent again",
    "lost_before": "a segment was missing at the capture point, until it was sent again",
    "lost_unseen": "the sender's IP ids skip packets that the capture lacks, after a timeout",
    "recovery": "the sender awaited an ACK with the smaller window that a loss left it",
    "zero_window": "the receiver's window was zero, or narrowed by unread data",
    "window_limited": "the sender had filled the receiver's window, and awaited an ACK",
    "nagle": "the sender held a short segment back until the last was acknowledged",
    "late_ack": "an ACK came later than any kernel sends it, or after a needless repeat",
    "no_handshake": "more was to come, but without the window's scale nothing says what held it",
    "timeout_or_pause": "a sender that has lost data before was silent for about one timeout",
    "not_accepted": "the server ignored a new connection's request, as it did others at that time",
}

# Each stall's kind of wait, and its reason if the server is the sender, or if the client is.
STALL_WAITS = {
    "round_trip": ("transfer", "round_trip", "round_trip"),
    "bandwidth": ("transfer", "bandwidth", "bandwidth"),
    "lost_beyond": ("retransmission", "lost_near_client", "lost_near_server"),
    "lost_before": ("retransmission", "lost_near_server", "lost_near_client"),
    "lost_unseen": ("retransmission", "loss_inferred", "loss_inferred"),
    "recovery": ("retransmission", "recovery", "recovery"),
    "zero_window": ("zero_window", "by_client", "by_server"),
    "window_limited": ("window_limited", "by_client", "by_server"),
    "nagle": ("nagle", "by_server", "by_client"),
    "late_ack": ("unexplained", "late_ack", "late_ack"),
    "no_handshake": ("unexplained", "no_handshake", "no_handshake"),
    "timeout_or_pause": ("unexplained", "timeout_or_pause", "timeout_or_pause"),
    "not_accepted": ("retransmission", "not_accepted", "not_accepted"),
}

TCP_STALLS = Table(
    "_tcp_stalls",
    "a time in which one end of a connection had data to send, and what set its pace",
    (
        TS,
        DUR,
        CONNECTION,
        Column("from_client", BOOL, "The client is the sender"),
        Column("stall", TEXT, "What it waited for", STALLS),
        SOURCE,
    ),
)

TABLES = (CONNECTIONS, TCP_STALLS)

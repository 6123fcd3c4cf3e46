# What is remembered of a connection. Positions are sequence numbers, unwrapped. Times are ns plus
# `TIME_SHIFT`, so that 0 can mean never.
#
# A repair is a retransmission that the receiver was waiting for. An episode is a run of repairs, or
# of stalls at a full window, that stand or fall together. It is revoked when later packets show
# that the repairs were needless, or that the window was still growing.

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t

cdef enum:
    FIN = 1, SYN = 2, RST = 4, PSH = 8, ACK = 16

cdef enum:
    # The bits of `Mark`, in `model/catalog/network.py`.
    RESENT = 1, SEEN = 2, REPAIR = 4, PROBE = 8, COPY = 16, MIRRORED = 32, REORDERED = 64
    ASIDE = 128

cdef enum:
    # In the order of `STALLS`, in `model/catalog/connections.py`.
    OWN_TIME = -1, ROUND_TRIP, BANDWIDTH, LOST_BEYOND, LOST_BEFORE, LOST_UNSEEN, RECOVERY
    ZERO_WINDOW, WINDOW_LIMITED, NAGLE, LATE_ACK, NO_HANDSHAKE, TIMEOUT_OR_PAUSE, NOT_ACCEPTED

cdef enum:
    UNKNOWN = -1, NO_OPTION = -2
    # Further holes are merged into the last one, and a copy comes within a few packets.
    MOST_HOLES = 4, RECENT = 4
    ETHERNET_MSS = 1460

cdef int64_t US = 1_000, MS = 1_000_000, SHIFT = 1LL << 60
TIME_SHIFT = SHIFT

cdef struct Packet:
    int64_t ts, row
    uint32_t seq, ack
    int32_t length, window, flags, ip_id
    # The edges of the first SACK block. Over IPv6, duplicate ACKs differ in nothing else.
    int64_t sack, sack_end

cdef struct Stall:
    int64_t connection, start, end
    # The run of retransmissions, or of full windows, that it belongs to.
    int64_t episode
    int32_t kind, is_client

# One end of a connection, and the bytes that it sends.
cdef struct Side:
    int64_t address, port
    # The capture point that saw it first.
    int32_t point
    # `next` is 0 until a position is known. `bytes` counts each byte of payload once.
    int64_t first, next, acked, bytes, missing
    # Holes are bytes that later ones overtook, with the time at which that showed.
    int32_t hole_count
    int64_t hole_start[MOST_HOLES]
    int64_t hole_end[MOST_HOLES]
    int64_t hole_ts[MOST_HOLES]
    # Its last few packets, by which copies are known.
    uint32_t recent[RECENT]
    int64_t recent_ts[RECENT]
    int32_t recent_point[RECENT]
    int32_t recent_count, ip_id, ip_id_step
    int64_t syn_ts, packet_ts
    int32_t scale, mss, ttl

    # The time from the capture point to this end and back: the least seen, and the latest.
    int64_t rtt, latest_rtt, timed_end, timed_ts
    # A far shorter round trip than the handshake's, which may be a proxy's. 0 if there is none.
    int64_t doubtful_rtt
    # The last ACK of more of its bytes, and the last that left some outstanding.
    int64_t acked_ts, partly_acked_ts
    # The window that its peer offers: the position of its edge, and the most that it ever was.
    int64_t edge, widest, sampled_edge, sampled_ts
    int32_t is_at_edge, is_zero, was_zero
    int64_t opened_ts
    # Where the window's scale is unknown: the least that fits all that it has had in flight.
    int64_t least_scale, sampled_window
    # The current episode of full windows, with its start and the widest window until then.
    int64_t full_episode, full_ts, full_width

    # Its last segment of data, its last new one, and the last ACK that let it send more.
    int64_t data_ts, fresh_ts, ack_ts
    # Its usual gap after a full segment, and after one in the middle of a write.
    int64_t usual_gap, inner_gap
    int32_t last_length, was_pushed, has_more, full_length, is_ack_pure, is_pushing
    # It has sent an ACK without data; and the evidence that Nagle's algorithm is off.
    int32_t sends_bare_acks, no_delay_votes
    # How often it began to send, and how long it took over its second turn.
    int64_t turns, second_pause
    Stall stall
    int64_t absorbed

    # The current episode of loss: it ends once `recover` is acknowledged.
    int64_t episode, episode_start, episode_ts, recover
    int32_t unproved_resends, is_recovering
    # It repeated its first request just as another client of its server did.
    int32_t is_in_crowd
    # When its data was first seen to have been lost.
    int64_t loss_ts
    # How long its earlier turns were still on their way after they had passed the capture point.
    int64_t undelivered

# The full segments from one address to another, on all their connections: the latest, and since
# when they have come without a pause.
cdef struct Link:
    uint64_t key
    int64_t busy_since, last_ts

cdef struct Connection:
    uint64_t key
    int64_t id, packets, retransmissions, syn_repeats, zero_windows, resets
    # Only these two are not shifted.
    int64_t first_ts, last_ts
    # The first SYN, the handshake's last ACK, and the first FIN or RST.
    int64_t opened_ts, established_ts, ended_ts
    # The two halves of the handshake's round trip together.
    int64_t rtt
    int32_t protocol, is_quic, is_superseded, ended_by_client, ended_by_reset
    # If the server reset it with more of a reply to send: how long after the request.
    int64_t cut_short
    # As it ends, data is being lost again and again; or a request is unacknowledged, with repeats.
    int32_t is_stuck, is_unheard
    Side client, server


cdef inline int64_t position(Side *side, uint32_t number) noexcept nogil:
    """Unwrap a sequence number of `side`'s. The first that is seen fixes the origin."""
    if not side.next:
        side.first = side.next = side.sampled_edge = (<int64_t>1 << 40) + number
    return side.next + <int32_t>(number - <uint32_t>side.next)


cdef inline int64_t segment_size(Side *me, Side *peer) noexcept nogil:
    """Return the size of a full segment. Without a handshake, Ethernet's is assumed."""
    if me.mss > 0 and peer.mss > 0:
        return min(me.mss, peer.mss)
    return ETHERNET_MSS

# Why a sender was silent. Each gap between its segments is judged when the next one passes.
#
# The capture point can be anywhere on the path. What passes it towards an end takes `rtt` of that
# end to have a visible effect, so every rule allows for that delay.

# Linux's least retransmission timeout, and a little under its least delay of an ACK.
cdef int64_t LEAST_RTO = 200 * MS, DELAYED_ACK = 30 * MS
# The longest delays of an ACK. Linux's is a round trip, if that is more. The TTL tells the systems.
cdef int64_t UNIX_ACK_DELAY = 40 * MS, WINDOWS_ACK_DELAY = 200 * MS, UNIX_TTL = 64
# Every path carries a segment of this length, and timestamps take some of each full one.
cdef int64_t SHORT_SEGMENT = 512, TIMESTAMP_BYTES = 12
cdef int32_t MOST_VOTES = 1 << 20
# By RFC 7323.
cdef int64_t LARGEST_SCALE = 14
# A sender leaves up to this part of a window unused, rather than send a runt (RFC 1122, 4.2.3.4).
cdef int64_t SLIVER = 8
# A window no larger than the first flight of RFC 3390 limits any path.
cdef int64_t TINY_WINDOW = 4 * ETHERNET_MSS
# A gap is a pause, and not the link's pace, from this many times the usual one.
cdef int64_t PAUSE_FACTOR = 8
# On a shorter path, a program's own timing can match a round trip by chance.
cdef int64_t TELLING_ROUND_TRIP = 5 * MS
# What a loaded machine may take to react to a packet.
cdef int64_t REACTION = 2 * MS
# A last flight that takes less than this to arrive is not worth telling.
cdef int64_t LONG_DELIVERY = 100 * MS
# Shorter stalls bear on no verdict, and would double the rows.
cdef int64_t SHORTEST_STALL = 100 * US


cdef inline bint is_scale_known(Side *one, Side *other) noexcept nogil:
    return min(one.scale, other.scale) >= 0 or NO_OPTION in (one.scale, other.scale)


cdef inline void note_round_trip(Side *end, int64_t sample, bint is_bare) noexcept nogil:
    """Keep the least. A NAT or proxy nearby may acknowledge for a server, but cannot answer."""
    if is_bare and end.syn_ts and not end.stall.is_client and sample < min(REACTION, end.rtt // 16):
        end.doubtful_rtt = max(sample, 1)
    elif end.doubtful_rtt and not is_bare and 2 * sample < end.rtt:
        end.rtt = min(sample, end.doubtful_rtt)
    elif end.rtt == UNKNOWN or sample < end.rtt:
        end.rtt = sample


cdef inline void note_ack(Side *sender, Side *peer, Packet *packet, int64_t acked) noexcept nogil:
    """Take what an ACK from `peer` says about `sender`'s bytes, and about its window."""
    cdef int64_t mss = segment_size(sender, peer)
    cdef int64_t window = packet.window
    cdef bint is_update = acked == sender.acked
    if min(sender.scale, peer.scale) >= 0 and not packet.flags & SYN:
        window <<= min(peer.scale, LARGEST_SCALE)
    if sender.timed_end and acked >= sender.timed_end:
        peer.latest_rtt = packet.ts - sender.timed_ts
        note_round_trip(peer, peer.latest_rtt, not packet.length)
        sender.timed_end = 0
    if acked > sender.acked and sender.data_ts:
        sender.acked_ts = packet.ts
        peer.sends_bare_acks |= not packet.length
        if acked < sender.next:
            sender.partly_acked_ts = packet.ts
    if acked > sender.acked or acked + window > sender.edge:
        sender.ack_ts, sender.is_ack_pure = packet.ts, not packet.length
        if not sender.sampled_ts:
            # Until this ACK has had its effect, the sender is bound by the edge before it.
            sender.sampled_edge, sender.sampled_ts = sender.edge, packet.ts
            sender.sampled_window = sender.edge - sender.acked
    sender.acked = max(sender.acked, acked)
    sender.edge = acked + window
    # The window of a SYN is never scaled, and often promises more than the buffer keeps.
    if not packet.flags & SYN:
        sender.widest = max(sender.widest, window)

    # A reader that falls behind may leave a sliver open, which no sender uses.
    cdef bint is_zero = not window or (
        SLIVER * window <= sender.widest
        and sender.next + mss > sender.edge
        and is_scale_known(sender, peer)
    )
    if sender.is_zero and not is_zero:
        sender.opened_ts = packet.ts
    sender.is_zero = is_zero
    sender.was_zero |= is_zero
    if is_update and 2 * window >= sender.widest and is_brief_narrowing(sender, peer, packet.ts):
        sender.stall.kind = WINDOW_LIMITED


cdef inline bint is_brief_narrowing(Side *me, Side *peer, int64_t ts) noexcept nogil:
    """A kernel may acknowledge a flight just before a prompt reader takes it."""
    return (
        me.stall.kind == ZERO_WINDOW
        and not me.was_zero
        and ts - me.stall.end <= REACTION
        and me.stall.end - me.stall.start <= 2 * (me.rtt + peer.rtt)
    )


cdef inline void settle_edge(Side *me, Side *peer, int64_t ts) noexcept nogil:
    """Decide whether the sender had filled the window, once the sampled ACK has reached it."""
    # A paced sender is still on its way to that edge until the very end of the round trip.
    if not me.sampled_ts or ts < me.sampled_ts + max(me.rtt, 0) * 15 // 16:
        return
    cdef int64_t window = me.sampled_window, flight = me.next - me.sampled_edge + window
    if window > 0 and me.acked_ts and not is_scale_known(me, peer):
        while window << me.least_scale < flight * 3 // 4 and me.least_scale < LARGEST_SCALE:
            me.least_scale += 1
    cdef int64_t usable = (window - me.widest // SLIVER) << me.least_scale
    me.is_at_edge = flight + segment_size(me, peer) > usable
    me.sampled_ts = 0


cdef inline bint is_full(Side *me, Side *peer, Packet *packet) noexcept nogil:
    """Tell whether a segment left more waiting. The last of a write is pushed, and mostly short."""
    if not packet.flags & PSH:
        if not me.full_length or packet.length < me.full_length:
            me.full_length = packet.length
        return packet.length >= SHORT_SEGMENT
    # Offload joins many.
    cdef int64_t mss = segment_size(me, peer)
    return (
        packet.length % mss == 0
        or (mss > TIMESTAMP_BYTES and packet.length % (mss - TIMESTAMP_BYTES) == 0)
        or (me.full_length >= SHORT_SEGMENT and packet.length % me.full_length == 0)
    )


cdef inline bint starts_turn(Side *me, Side *peer) noexcept nogil:
    """A short message in the middle of a long one, as HTTP/2's flow control is, ends no turn."""
    if me.has_more and peer.last_length < SHORT_SEGMENT:
        return False
    return peer.fresh_ts > me.data_ts or not me.data_ts


cdef inline int32_t why_silent(
    Side *me, Side *peer, Packet *packet, Link *link, bint has_steady_ids, bint has_skipped_ids
) noexcept nogil:
    """Name what held back the new data in `packet`."""
    cdef int64_t ts = packet.ts, gap = ts - max(me.data_ts, peer.fresh_ts)
    if me.was_zero and (me.is_zero or me.opened_ts > ts - gap):
        return ZERO_WINDOW
    if has_skipped_ids and gap >= LEAST_RTO:
        return LOST_UNSEEN
    cdef int64_t near = max(me.rtt, 0), far = max(peer.rtt, 0), window = me.edge - me.acked
    # Without ids, a segment that was lost before the capture point leaves only its timeout. That
    # is the round trip plus the least, and a probe of the tail adds a second round trip.
    if me.loss_ts and not has_steady_ids and 0 <= gap - LEAST_RTO <= 4 * (near + far) + DELAYED_ACK:
        return TIMEOUT_OR_PAUSE
    if starts_turn(me, peer):
        return OWN_TIME

    cdef bint is_prompt = me.rtt == UNKNOWN or ts - me.ack_ts <= near * 3 // 2 + REACTION
    # After a long wait at the window's edge, a little lateness does not make it the sender's.
    is_prompt |= me.is_at_edge != 0 and 4 * (ts - me.ack_ts) < gap
    cdef bint has_edge = is_scale_known(me, peer)
    # A window may end within a segment, so a long one that is not full may also leave more.
    cdef bint may_have_more = me.has_more or me.last_length >= SHORT_SEGMENT
    # A lost segment holds the window's edge still until it is repaired.
    if is_prompt and me.is_at_edge and me.is_recovering and me.acked <= me.recover:
        return RECOVERY
    # What only fills a queue beyond the capture point is not what limits the transfer.
    cdef int64_t queued = peer.latest_rtt - far - REACTION if me.acked < me.next else 0
    if is_prompt and me.is_at_edge and (has_edge or may_have_more):
        # A reader that keeps up announces its window again as soon as that has doubled.
        if 2 * window < me.widest:
            return ZERO_WINDOW
        if 2 * queued <= near + far or me.widest << me.least_scale <= TINY_WINDOW:
            return WINDOW_LIMITED if has_edge else NO_HANDSHAKE
    # Unread data has taken most of the window.
    if is_prompt and may_have_more and 4 * window < me.widest:
        return ZERO_WINDOW
    if is_held_by_nagle(me, peer, packet):
        if not me.no_delay_votes:
            return NAGLE
        me.no_delay_votes -= 1
    if not me.has_more:
        # Long segments that keep step with the ACKs may be held by a window that we cannot size.
        if may_have_more and not me.syn_ts and 0 <= ts - me.ack_ts <= near * 3 // 2:
            return NO_HANDSHAKE
        return OWN_TIME
    if not is_prompt and me.acked >= me.next:
        if link.busy_since <= me.data_ts and ts - link.last_ts <= near + far + REACTION:
            # It queued behind the other connections between these machines.
            return BANDWIDTH
        # All was acknowledged long ago. A slow link leaves such gaps within a write, too.
        return OWN_TIME if gap > PAUSE_FACTOR * me.inner_gap else BANDWIDTH
    # A steady pace, or a queue on the path, is the link's doing. A gap of over a quarter of a round
    # trip parts two flights.
    if 2 * gap <= 3 * me.usual_gap or (4 * queued > near + far and gap < near + far):
        return BANDWIDTH
    if me.is_recovering and (4 * gap > near + far or gap > 4 * me.usual_gap):
        return RECOVERY
    if 4 * gap <= near + far:
        return BANDWIDTH
    return ROUND_TRIP if me.syn_ts else NO_HANDSHAKE


cdef inline bint is_held_by_nagle(Side *me, Side *peer, Packet *packet) noexcept nogil:
    """Nagle's algorithm sends a short segment the moment that all earlier ones are acknowledged."""
    cdef int64_t near = max(me.rtt, 0), far = max(peer.rtt, 0)
    cdef int64_t since_ack = packet.ts - me.ack_ts, until_ack = me.ack_ts - me.data_ts
    if packet.length >= segment_size(me, peer) - TIMESTAMP_BYTES:
        return False
    if me.acked < me.next or not me.is_ack_pure or until_ack < 0:
        return False
    if since_ack > near * 3 // 2 + REACTION:
        return False
    if not (me.syn_ts and peer.syn_ts):
        # Both round trips are only upper bounds.
        return until_ack >= DELAYED_ACK and (2 * since_ack <= until_ack or since_ack >= near // 2)
    if until_ack >= far + DELAYED_ACK:
        return since_ack >= near // 2
    # Without a delayed ACK it costs one round trip, and only close timing tells it from chance.
    if me.has_more or near + far <= TELLING_ROUND_TRIP:
        return False
    cdef int64_t jitter = MS + near // 10
    return abs(since_ack - near) <= jitter


cdef inline void note_no_delay(Side *me, Side *peer, int64_t gap) noexcept nogil:
    """Take two short segments without an ACK in between. The capture may just have missed that."""
    cdef bint is_certain = 2 * gap < me.rtt + peer.rtt
    me.no_delay_votes = MOST_VOTES if is_certain else min(me.no_delay_votes + 1, MOST_VOTES)


cdef inline int64_t undelivered(Side *me, Side *peer) noexcept nogil:
    """Return how long `me`'s latest turn queued beyond the capture point, as its ACKs tell.

    The last ACK may be delayed on purpose, so only those before it count.
    """
    cdef int64_t late = me.partly_acked_ts - me.data_ts - peer.rtt
    if min(me.rtt, peer.rtt) == UNKNOWN or not peer.data_ts:
        return 0
    return late if late > max(LONG_DELIVERY, me.rtt + peer.rtt) else 0


cdef inline bint is_ack_overdue(Side *me, Side *peer, int64_t waited) noexcept nogil:
    """Tell whether `me` was silent for longer than a kernel is, however busy its program.

    That takes a capture that holds its bare ACKs.
    """
    cdef int64_t near = max(me.rtt, 0), delay = max(UNIX_ACK_DELAY, near + max(peer.rtt, 0))
    if me.ttl > UNIX_TTL:
        delay = WINDOWS_ACK_DELAY
    return me.sends_bare_acks and waited > near + delay * 3 // 2

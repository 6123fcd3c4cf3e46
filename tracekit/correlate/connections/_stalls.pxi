# Why a sender was silent. Each gap between its segments is judged when the next one passes.
#
# The capture point can be anywhere on the path. What passes it towards an end takes `rtt` of that
# end to have a visible effect, so every rule allows for that delay.

# Linux's least retransmission timeout, and a little under its least delay of an ACK.
cdef int64_t LEAST_RTO = 200 * MS, DELAYED_ACK = 30 * MS
# What a loaded machine may take to react to a packet.
cdef int64_t REACTION = 2 * MS
# Shorter stalls bear on no verdict, and would double the rows.
cdef int64_t SHORTEST_STALL = 100 * US


cdef inline void note_ack(Side *sender, Side *peer, Packet *packet, int64_t acked) noexcept nogil:
    """Take what an ACK from `peer` says about `sender`'s bytes, and about its window."""
    cdef int64_t sample, mss = segment_size(sender, peer)
    cdef bint has_scale = min(sender.scale, peer.scale) >= 0
    cdef bint is_scale_known = has_scale or NO_OPTION in (sender.scale, peer.scale)
    cdef int64_t window = packet.window
    if has_scale and not packet.flags & SYN:
        window <<= min(peer.scale, 14)
    if sender.timed_end and acked >= sender.timed_end:
        peer.latest_rtt = sample = packet.ts - sender.timed_ts
        peer.rtt = sample if peer.rtt == UNKNOWN else min(peer.rtt, sample)
        sender.timed_end = 0
    if acked > sender.acked or acked + window > sender.edge:
        sender.ack_ts, sender.is_ack_pure = packet.ts, not packet.length
        if not sender.sampled_ts:
            # Until this ACK has had its effect, the sender is bound by the edge before it.
            sender.sampled_edge, sender.sampled_ts = sender.edge, packet.ts
    sender.acked = max(sender.acked, acked)
    sender.edge, sender.widest = acked + window, max(sender.widest, window)

    # A reader that falls behind may leave a sliver open, which no sender uses.
    cdef bint is_shut = not window or (
        is_scale_known and sender.next + mss > sender.edge and 8 * window <= sender.widest
    )
    if sender.is_shut and not is_shut:
        sender.opened_ts = packet.ts
    sender.is_shut = is_shut
    sender.was_shut |= is_shut


cdef inline void settle_edge(Side *me, Side *peer, int64_t ts) noexcept nogil:
    """Decide whether the sender had filled the window, once the sampled ACK has reached it."""
    if me.sampled_ts and ts >= me.sampled_ts + max(me.rtt, 0) * 3 // 4:
        # Senders leave some of a window unused, rather than send a runt.
        me.is_at_edge = me.next + segment_size(me, peer) + me.widest // 8 > me.sampled_edge
        me.sampled_ts = 0


cdef inline bint is_full(Side *me, Side *peer, Packet *packet) noexcept nogil:
    """Tell whether a segment left more waiting. The last of a write is pushed, and mostly short."""
    if not packet.flags & PSH:
        if not me.full_length or packet.length < me.full_length:
            me.full_length = packet.length
        return packet.length >= 512
    # Timestamps take 12 bytes of each segment, and offload joins many.
    cdef int64_t mss = segment_size(me, peer)
    return (
        packet.length % mss == 0
        or (mss > 12 and packet.length % (mss - 12) == 0)
        or (me.full_length >= 512 and packet.length % me.full_length == 0)
    )


cdef inline int32_t why_silent(
    Side *me, Side *peer, int64_t ts, bint is_next_full, bint has_skipped_ids
) noexcept nogil:
    """Name what held back new data until `ts`."""
    cdef int64_t gap = ts - max(me.data_ts, peer.fresh_ts)
    if me.was_shut and (me.is_shut or me.opened_ts > ts - gap):
        return ZERO_WINDOW
    if has_skipped_ids and gap >= LEAST_RTO:
        return LOST_UNSEEN
    if peer.fresh_ts > me.data_ts or not me.data_ts:
        return OWN_TIME

    cdef int64_t near = max(me.rtt, 0), far = max(peer.rtt, 0), since_ack = ts - me.ack_ts
    cdef bint is_prompt = since_ack <= near * 3 // 2 + REACTION
    if not (me.has_more and is_next_full) and is_held_by_nagle(me, peer, ts):
        return NAGLE
    if me.is_at_edge and is_prompt:
        # A lost segment holds the window's edge still until it is repaired.
        if me.is_recovering and me.acked <= me.recover:
            return RECOVERY
        if min(me.scale, peer.scale) == UNKNOWN:
            return NO_HANDSHAKE if me.has_more else OWN_TIME
        # A window that only fills a queue on the path is not what limits the transfer.
        if peer.latest_rtt <= far + (near + far) // 2 + REACTION or me.widest <= 4 * 1460:
            return WINDOW_LIMITED
    if not me.has_more:
        return OWN_TIME

    cdef bint stands_out = 2 * gap > 3 * me.usual_gap
    if me.rtt == UNKNOWN:
        return NO_HANDSHAKE
    if is_prompt or me.acked < me.next:
        if stands_out and 4 * gap > near + far:
            return RECOVERY if me.is_recovering else ROUND_TRIP
        return BANDWIDTH
    # All was acknowledged long ago. On a slow link every gap is like this one.
    return OWN_TIME if gap > 8 * me.usual_gap else BANDWIDTH


cdef inline bint is_held_by_nagle(Side *me, Side *peer, int64_t ts) noexcept nogil:
    """Nagle's algorithm sends a short segment the moment that all earlier ones are acknowledged."""
    cdef int64_t near = max(me.rtt, 0), far = max(peer.rtt, 0), since_ack = ts - me.ack_ts
    if me.acked < me.next or not me.is_ack_pure or me.ack_ts < me.data_ts:
        return False
    # Without a handshake, the round trips are only upper bounds.
    if not me.syn_ts:
        return me.ack_ts - me.data_ts >= DELAYED_ACK and since_ack <= min(near, REACTION) + MS
    if me.ack_ts - me.data_ts >= far + DELAYED_ACK:
        return near // 2 <= since_ack <= near * 3 // 2 + REACTION
    # Without a delayed ACK it costs one round trip, and only close timing tells it from chance.
    return not me.has_more and near + far > 5 * MS and abs(since_ack - near) <= MS + near // 10

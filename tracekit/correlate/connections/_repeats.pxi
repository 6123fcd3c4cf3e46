# Bytes that the capture shows twice or late: copies of a packet, and holes in the sequence.

# How soon a mirror port or a second interface shows a packet again. Without an IP id, a longer
# allowance would swallow packets that are merely alike.
cdef int64_t COPY_WITH_ID = 2 * MS, COPY_WITHOUT_ID = 50 * US
# Without a round trip to go by, a hole that is filled this soon was reordering, as in Wireshark.
cdef int64_t QUICK_FILL = 3 * MS


cdef inline uint8_t copy_mark(
    Connection *own, Side *me, Side *peer, Packet *packet, int32_t point
) noexcept nogil:
    """Tell whether the capture has shown this very packet before, and whether at this point."""
    if me.point == UNKNOWN:
        me.point = point
    if own.protocol == TCP and point != me.point and is_old(me, peer, packet):
        return COPY
    cdef uint32_t signature = packet.seq
    signature = (signature * 0x9E3779B1u + packet.ack) * 0x9E3779B1u + packet.length
    signature = (signature * 0x9E3779B1u + packet.window) * 0x9E3779B1u + packet.flags
    signature = signature * 0x9E3779B1u + packet.ip_id
    signature = signature * 0x9E3779B1u + packet.sack + packet.sack_end
    cdef int64_t allowed = COPY_WITH_ID if packet.ip_id > 0 else COPY_WITHOUT_ID
    cdef int at
    # Datagrams without any id or number may be alike on purpose.
    if packet.ip_id > 0 or packet.seq != <uint32_t>UNKNOWN:
        for at in range(RECENT):
            if me.recent[at] == signature and packet.ts - me.recent_ts[at] <= allowed:
                return COPY | MIRRORED if me.recent_point[at] == point else COPY
    at = me.recent_count = (me.recent_count + 1) % RECENT
    me.recent[at], me.recent_ts[at], me.recent_point[at] = signature, packet.ts, point
    return 0


cdef inline bint is_old(Side *me, Side *peer, Packet *packet) noexcept nogil:
    """Tell whether a segment says nothing that its sender has not been seen to say."""
    if not me.packet_ts:
        return False
    cdef int64_t start = position(me, packet.seq)
    cdef int at
    if packet.flags & ACK and position(peer, packet.ack) > peer.acked:
        return False
    for at in range(me.hole_count):
        if packet.length and me.hole_start[at] <= start < me.hole_end[at]:
            return False
    return start + packet.length + (packet.flags & (SYN | FIN) != 0) <= me.next


cdef inline bint is_too_soon(Side *me, Side *peer, int64_t elapsed) noexcept nogil:
    """A sender learns of a hole, and its repair arrives, a whole round trip after it shows."""
    if UNKNOWN in (me.rtt, peer.rtt):
        return elapsed < QUICK_FILL
    return 2 * elapsed < me.rtt + peer.rtt


cdef inline void add_hole(Side *me, int64_t end, int64_t ts) noexcept nogil:
    cdef int at, kept = 0
    # What was acknowledged did arrive, so only the capture missed it.
    for at in range(me.hole_count):
        if me.hole_end[at] > max(me.acked, me.hole_start[at]):
            me.hole_start[kept], me.hole_end[kept] = me.hole_start[at], me.hole_end[at]
            me.hole_ts[kept] = me.hole_ts[at]
            kept += 1
    if kept < MOST_HOLES:
        me.hole_start[kept], me.hole_ts[kept] = me.next, ts
        kept += 1
    me.hole_count, me.hole_end[kept - 1] = kept, end
    me.missing += end - me.next
    me.next = end


cdef inline int64_t fill_holes(Side *me, int64_t start, int64_t end, int64_t *since) noexcept nogil:
    """Return how many of these bytes were missing, and set `since` to when that showed."""
    cdef int64_t overlap, filled = 0
    cdef int at
    for at in range(me.hole_count):
        overlap = min(end, me.hole_end[at]) - max(start, me.hole_start[at])
        if overlap > 0:
            filled, since[0] = filled + overlap, me.hole_ts[at]
            if start <= me.hole_start[at]:
                me.hole_start[at] = min(end, me.hole_end[at])
            elif end >= me.hole_end[at]:
                me.hole_end[at] = start
    # A merged hole, or one that was filled in its middle, spans more than is missing.
    filled = min(filled, me.missing)
    me.missing -= filled
    return filled


cdef inline int32_t open_holes(Side *me) noexcept nogil:
    cdef int32_t at, count = 0
    for at in range(me.hole_count):
        count += me.hole_end[at] > max(me.acked, me.hole_start[at])
    return count

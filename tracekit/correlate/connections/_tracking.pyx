# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
# cython: cdivision=True
"""One pass over a capture's packets, with state for each connection."""

import numpy as np

cimport cython
from libc.stdlib cimport llabs as abs
from libc.string cimport memset

include "_state.pxi"
include "_repeats.pxi"
include "_stalls.pxi"

cdef enum:
    TCP = 0, UDP = 1
    # IANA's system ports, and the start of Linux's range for clients.
    WELL_KNOWN_PORTS = 1024, FIRST_EPHEMERAL_PORT = 32768
    SERVER_SLOTS = 4093
    # Random IP ids do not rise by one this often.
    STEADY_STEPS = 3
    # A packet is overtaken by at most a window of others, and a loss takes at most a flight. An id
    # that is further off is from another counter.
    MOST_OVERTAKING = 1024, MOST_SKIPPED = 64
    # A receiver that tunes its buffer measures a round trip or two before each step.
    TUNING_ROUND_TRIPS = 8
    # One repeat may be a probe of the tail, or still on its way.
    VAIN_REPEATS = 2

# The timers of requests that were dropped together differ by a few ticks.
cdef int64_t CROWD_SPAN = 50 * MS

# What a server sends after such a pause, unasked, is no longer its reply. Idle timeouts and
# heartbeats start at 5 s.
cdef int64_t PUSH_PAUSE = 5_000 * MS

cdef Connection an_example
cdef Stall a_stall
CONNECTION = np.asarray(<Connection[:1]>&an_example).dtype
STALL = np.asarray(<Stall[:1]>&a_stall).dtype


@cython.final
cdef class Tracker:
    cdef public object table
    cdef public Py_ssize_t count
    cdef public int64_t next_id
    # The address and port of known servers. A collision only loses a hint.
    cdef int64_t servers[SERVER_SLOTS]
    # For each of those: the last connection to repeat its first request, and when it did.
    cdef int64_t unheard[SERVER_SLOTS]
    cdef int64_t unheard_ts[SERVER_SLOTS]
    # A collision only ends a link's run.
    cdef Link links[SERVER_SLOTS]
    # By address: how often its IP ids rose by one within a connection, and how often they leapt.
    cdef int32_t[:, ::1] id_steps
    cdef Stall[::1] stalls
    cdef int64_t[:, ::1] repairs
    cdef int64_t[::1] revoked
    cdef Py_ssize_t stall_count, repair_count, revoked_count
    cdef int64_t rows_before

    def __init__(self, first_id, const int64_t[::1] servers):
        for at in range(servers.shape[0]):
            self.servers[<uint64_t>servers[at] % SERVER_SLOTS] = servers[at]
        self.table, self.next_id = np.empty(0, CONNECTION), first_id
        self.id_steps = np.zeros((1, 2), np.int32)

    def track(self, rows, const int64_t[::1] groups, int64_t[::1] slots):
        cdef const int64_t[::1] ts = rows.ts, seq = rows.seq, ack = rows.ack, ip_id = rows.ip_id
        cdef const int64_t[::1] src = rows.src, dst = rows.dst, sack = rows.sack
        cdef const int64_t[::1] sack_end = rows.sack_end
        cdef const int32_t[::1] flags = rows.flags, length = rows.length, window = rows.window
        cdef const int32_t[::1] protocol = rows.protocol, point = rows.point
        cdef const int32_t[::1] scale = rows.scale, mss = rows.mss, ttl = rows.ttl
        cdef const uint8_t[::1] is_quic = rows.is_quic
        cdef const uint64_t[::1] key = rows.key
        cdef Py_ssize_t row, total = len(rows)
        self._make_room(rows, slots)
        cdef Connection[::1] table = self.table
        ids, marks = np.empty(total, np.int64), np.zeros(total, np.uint8)
        cdef int64_t[::1] id_of = ids
        cdef uint8_t[::1] mark_of = marks
        cdef Connection *own
        cdef Side *me
        cdef Side *peer
        cdef Packet packet
        with nogil:
            for row in range(total):
                packet = Packet(
                    ts[row] + SHIFT, self.rows_before + row, seq[row], ack[row],
                    max(length[row], 0), window[row], flags[row], ip_id[row],
                    sack[row], sack_end[row],
                )
                own = &table[slots[groups[row]]] if slots[groups[row]] >= 0 else NULL
                if own == NULL or is_reopened(own, &packet, src[row]):
                    if own != NULL:
                        own.is_superseded = True
                    slots[groups[row]], own = self.count, &table[self.count]
                    self._open(own, key[row], protocol[row], &packet, src[row], dst[row])
                me, peer = sides(own, src[row])
                own.packets += 1
                own.last_ts = max(own.last_ts, ts[row])
                own.is_quic |= is_quic[row]
                id_of[row] = own.id
                mark_of[row] = copy_mark(own, me, peer, &packet, point[row])
                if mark_of[row]:
                    continue
                if own.protocol == TCP:
                    if packet.flags & SYN:
                        me.scale, me.mss = scale[row], mss[row]
                    me.ttl = ttl[row]
                    mark_of[row] = self._segment(own, me, peer, &packet)
                else:
                    me.bytes += packet.length
        self.rows_before += total
        return ids, marks

    def drain(self):
        found = (
            np.array(self.stalls[: self.stall_count], STALL),
            np.array(self.repairs[: self.repair_count]),
            np.array(self.revoked[: self.revoked_count]),
        )
        self.stall_count = self.repair_count = self.revoked_count = 0
        return found

    cdef _make_room(self, rows, slots):
        """A packet opens at most one connection, and ends at most two stalls and two episodes."""
        wanted = self.count + (np.asarray(slots) < 0).sum() + np.count_nonzero(rows.flags & SYN)
        if wanted >= len(self.table):
            grown = np.empty(wanted * 5 // 4 + 1, CONNECTION)
            grown.view(np.uint8)[: self.table.nbytes] = self.table.view(np.uint8)
            self.table = grown
        self.stalls = np.empty(2 * len(rows) + 1, STALL)
        self.repairs = np.empty((len(rows) + 1, 2), np.int64)
        self.revoked = np.empty(2 * len(rows) + 1, np.int64)
        missing = (int(rows.src.max(initial=0)) >> 20) + 1 - self.id_steps.shape[0]
        if missing > 0:
            self.id_steps = np.pad(self.id_steps, ((0, 2 * missing), (0, 0)))

    cdef void _open(
        self, Connection *own, uint64_t key, int32_t protocol, Packet *packet, int64_t src,
        int64_t dst,
    ) noexcept nogil:
        memset(own, 0, sizeof(Connection))
        self.count += 1
        own.key, own.protocol, own.rtt = key, protocol, UNKNOWN
        own.first_ts = own.last_ts = packet.ts - SHIFT
        own.id = UNKNOWN
        if protocol in (TCP, UDP):
            own.id = self.next_id
            self.next_id += 1
        if not self._is_from_client(protocol, packet, src, dst):
            src, dst = dst, src
        if protocol == TCP and packet.flags & SYN:
            self.servers[dst % SERVER_SLOTS] = dst
        start_side(&own.client, src, own.id, True)
        start_side(&own.server, dst, own.id, False)

    cdef bint _is_from_client(
        self, int32_t protocol, Packet *packet, int64_t src, int64_t dst
    ) noexcept nogil:
        """A capture can start with a reply, so without a handshake the ports decide."""
        if protocol == TCP and packet.flags & SYN:
            return not packet.flags & ACK
        if self.servers[dst % SERVER_SLOTS] == dst:
            return True
        if self.servers[src % SERVER_SLOTS] == src:
            return False
        return port_class(port_of(src)) >= port_class(port_of(dst))

    cdef uint8_t _segment(
        self, Connection *own, Side *me, Side *peer, Packet *packet
    ) noexcept nogil:
        if packet.flags & (FIN | RST) and not own.ended_ts:
            own.ended_ts, own.ended_by_reset = packet.ts, packet.flags & RST != 0
            own.ended_by_client = me == &own.client
            if own.ended_by_reset and is_in_mid_reply(me, peer):
                own.cut_short = packet.ts - peer.fresh_ts
        if packet.flags & RST:
            own.resets += 1
            return 0
        own.zero_windows += not packet.window and not packet.flags & (SYN | FIN)
        if packet.flags & SYN and not own.established_ts and position(me, packet.seq) != me.first:
            # A server that keeps no state answers each SYN with another number.
            me.next = 0
        shake_hands(own, me, peer, packet)
        settle_edge(me, peer, packet.ts)
        cdef uint8_t mark = self._place(own, me, peer, packet)
        own.retransmissions += mark & RESENT
        if packet.flags & ACK and not mark & COPY:
            self._acknowledge(peer, me, packet)
        me.packet_ts = packet.ts
        return mark

    cdef uint8_t _place(
        self, Connection *own, Side *me, Side *peer, Packet *packet
    ) noexcept nogil:
        """Put a segment among its sender's others, and say what it is."""
        cdef bint is_first = not me.packet_ts
        cdef int64_t start = position(me, packet.seq)
        cdef int64_t end = start + packet.length + (packet.flags & (SYN | FIN) != 0)
        cdef bint was_one_segment = me.ip_id_step == 1
        cdef int32_t id_step = self._id_step(me, peer, packet)
        if packet.length <= 1 and not packet.flags & (SYN | FIN):
            # A keep-alive repeats the last byte. A probe of a zero window may send the next.
            if start == me.next - 1 and (me.acked >= me.next or not packet.flags & PSH):
                return PROBE
            if packet.length and not packet.flags & PSH and (is_first or me.is_zero):
                me.next = max(me.next, end * is_first)
                me.acked = max(me.acked, end * is_first)
                return PROBE
        if start > me.next:
            # The ACK of a repeated request may be the first sign of a reply that was lost long ago.
            add_hole(me, start, peer.fresh_ts if peer.unproved_resends else packet.ts)
        elif start == me.next and id_step > 0 and was_one_segment:
            # The missing packets held no new bytes. With nothing to acknowledge, they were repairs.
            if peer.packet_ts and peer.data_ts < me.data_ts:
                own.retransmissions += min(id_step, open_holes(me))
        if start == end:
            return 0
        if start >= me.next:
            if packet.length:
                self._send(me, peer, packet, end, id_step > 0)
            me.next, me.bytes = end, me.bytes + packet.length
            return ASIDE if me.is_pushing and packet.length else 0

        cdef int64_t since = packet.ts, filled = fill_holes(me, start, end, &since)
        cdef int64_t novel = filled + max(end - me.next, 0) + max(me.first - start, 0)
        me.bytes += min(novel, packet.length)
        me.first, me.next = min(me.first, start), max(me.next, end)
        if id_step < 0:
            return REORDERED if novel else COPY
        if filled and not self._has_steady_ids(me, packet):
            if is_too_soon(me, peer, packet.ts - since):
                return REORDERED
        cdef uint8_t mark = RESENT if novel else RESENT | SEEN
        me.timed_end = 0
        if not packet.length or end <= me.acked:
            return mark
        cdef int32_t kind = LOST_BEFORE if filled else LOST_BEYOND
        if kind == LOST_BEYOND and self._is_unaccepted(own, me, packet):
            kind = NOT_ACCEPTED
        self._repair(me, peer, packet, start, kind)
        return mark | REPAIR

    cdef bint _is_unaccepted(self, Connection *own, Side *me, Packet *packet) noexcept nogil:
        """Tell whether a repeated request met a full accept queue, which drops it and the ACK.

        That hits many connections at once, and the server soon repeats its SYN-ACK.
        """
        cdef Side *server = &own.server
        if me == server or not own.established_ts or me.acked > me.first + 1:
            return False
        cdef int64_t slot = (server.address << 20 | server.port + 1) % SERVER_SLOTS
        if self.unheard[slot] != own.id:
            me.is_in_crowd |= packet.ts - self.unheard_ts[slot] < CROWD_SPAN
        self.unheard[slot], self.unheard_ts[slot] = own.id, packet.ts
        return me.is_in_crowd or server.packet_ts > own.established_ts + own.rtt

    cdef bint _has_steady_ids(self, Side *me, Packet *packet) noexcept nogil:
        """Linux counts each connection's IPv4 packets. Other stacks count all, or use chance."""
        cdef int32_t *steps = &self.id_steps[me.address, 0]
        return packet.ip_id > 0 and steps[0] >= STEADY_STEPS and steps[0] > 4 * steps[1]

    cdef int32_t _id_step(self, Side *me, Side *peer, Packet *packet) noexcept nogil:
        """Return how many packets are missing before this one, or -1 if it was overtaken."""
        cdef int32_t *steps = &self.id_steps[me.address, 0]
        # Linux shows itself by the id 0 of its SYN-ACK.
        if not packet.ip_id and packet.flags & (SYN | ACK) == SYN | ACK:
            steps[0] = max(steps[0], STEADY_STEPS)
        if packet.ip_id <= 0 or packet.flags & SYN:
            return 0
        cdef int32_t step = <int16_t>(packet.ip_id - me.ip_id), usual = me.ip_id_step
        cdef bint is_steady = self._has_steady_ids(me, packet)
        if is_steady and usual and -MOST_OVERTAKING < step < 0:
            return -1
        if usual and packet.ts - me.packet_ts > MS:
            steps[not 0 < step <= usual] += 1
        # A segment that offload will cut, or has joined, takes an id for each of its pieces.
        me.ip_id = packet.ip_id
        cdef int64_t piece = max(segment_size(me, peer) - TIMESTAMP_BYTES, 1)
        me.ip_id_step = 1 + max(packet.length - 1, 0) // piece
        return step - usual if is_steady and usual and 0 < step - usual <= MOST_SKIPPED else 0

    cdef void _send(
        self, Side *me, Side *peer, Packet *packet, int64_t end, bint has_skipped_ids
    ) noexcept nogil:
        cdef int64_t ts = packet.ts, since = max(me.data_ts, peer.fresh_ts), gap = ts - since
        cdef uint64_t pair = <uint64_t>me.address * 0x9E3779B1u + peer.address + 1
        cdef Link *link = &self.links[pair % SERVER_SLOTS]
        if link.key != pair:
            link.key, link.last_ts = pair, 0
        cdef int32_t kind = why_silent(
            me, peer, packet, link, self._has_steady_ids(me, packet), has_skipped_ids
        )
        cdef bint is_turn = starts_turn(me, peer)
        if kind == ZERO_WINDOW and not me.is_zero and me.opened_ts > since:
            ts = min(ts, me.opened_ts + max(me.rtt, 0) * 3 // 2 + REACTION)
        if kind == OWN_TIME and is_turn and since and not me.stall.is_client:
            self._await_request(me, peer, packet)
        else:
            self._stall(me, since, ts, kind, full_episode(me, peer, packet, kind))
        if is_turn:
            # A pause of a timeout's length starts the congestion window afresh (RFC 5681).
            me.is_recovering &= packet.ts - me.data_ts < LEAST_RTO + max(me.rtt + peer.rtt, 0)
            me.is_at_edge = me.is_pushing = False
            if peer.next and position(peer, packet.ack) >= peer.next:
                peer.undelivered += undelivered(peer, me)
            me.turns += 1
            if me.turns == 2:
                me.second_pause = max(gap - max(me.rtt, 0), 0)
        elif kind == OWN_TIME and gap >= PUSH_PAUSE and not me.stall.is_client:
            me.is_pushing = True
        elif me.has_more:
            me.usual_gap += (gap - me.usual_gap) // 4
            if not me.was_pushed:
                me.inner_gap += (gap - me.inner_gap) // 4
        elif me.acked < me.next and max(me.last_length, packet.length) < SHORT_SEGMENT:
            if not packet.flags & FIN:
                note_no_delay(me, peer, gap)
        if kind == LOST_UNSEEN:
            me.is_recovering, me.loss_ts = True, me.loss_ts or packet.ts
        me.data_ts = me.fresh_ts = packet.ts
        me.has_more, me.was_zero = is_full(me, peer, packet), me.is_zero
        me.last_length, me.was_pushed = packet.length, packet.flags & PSH
        if me.has_more:
            if packet.ts - link.last_ts > max(me.rtt + peer.rtt, 0) + REACTION:
                link.busy_since = packet.ts
            link.last_ts = packet.ts
        if not me.timed_end:
            me.timed_end, me.timed_ts = end, packet.ts

    cdef void _await_request(self, Side *me, Side *peer, Packet *packet) noexcept nogil:
        """Take from a server's turn the time in which its kernel still lacked the request."""
        cdef int64_t since = peer.fresh_ts, acked_ts = peer.acked_ts
        if peer.unproved_resends:
            since = peer.data_ts
        if peer.acked < peer.next:
            acked_ts = packet.ts if position(peer, packet.ack) >= peer.next else 0
        if me.doubtful_rtt:
            note_round_trip(me, packet.ts - since, False)
        if peer.partly_acked_ts > since + max(me.rtt, 0) + REACTION:
            self._stall(me, since, peer.partly_acked_ts, BANDWIDTH, 0)
            since = peer.partly_acked_ts
        if is_ack_overdue(me, peer, acked_ts - since):
            self._stall(me, since, acked_ts, LATE_ACK, 0)

    cdef void _repair(
        self, Side *me, Side *peer, Packet *packet, int64_t start, int32_t kind
    ) noexcept nogil:
        """Take a retransmission that the receiver, as far as is known yet, is waiting for."""
        if me.acked >= me.recover:
            me.episode, me.episode_start, me.episode_ts = packet.row + 1, start, packet.ts
            me.recover, me.unproved_resends = me.next, 0
        me.loss_ts = me.loss_ts or packet.ts
        me.unproved_resends += start == me.episode_start and kind != LOST_BEFORE
        if me.was_zero:
            kind = ZERO_WINDOW
        self._stall(me, max(me.data_ts, peer.fresh_ts), packet.ts, kind, me.episode)
        me.data_ts, me.is_recovering, me.was_zero = packet.ts, True, me.is_zero
        self.repairs[self.repair_count, 0] = packet.row - self.rows_before
        self.repairs[self.repair_count, 1] = me.episode
        self.repair_count += 1

    cdef void _acknowledge(self, Side *sender, Side *peer, Packet *packet) noexcept nogil:
        cdef int64_t acked = position(sender, packet.ack)
        if sender.unproved_resends and acked > sender.episode_start:
            # The original arrived if the receiver reports the repeat as a duplicate (RFC 2883),
            # or answers sooner than the repeat could have reached it.
            if packet.sack != UNKNOWN and position(sender, packet.sack) == sender.episode_start:
                sender.unproved_resends -= 1
            elif 2 * (packet.ts - sender.episode_ts) < peer.rtt - MS:
                sender.unproved_resends = 0
            if not sender.unproved_resends:
                sender.is_recovering = False
                self._revoke(sender.episode)
        if acked >= sender.acked:
            note_ack(sender, peer, packet, acked)
        if sender.full_episode and 2 * sender.widest >= 3 * sender.full_width:
            self._revoke(sender.full_episode)
            sender.full_episode = 0

    cdef void _revoke(self, int64_t episode) noexcept nogil:
        self.revoked[self.revoked_count] = episode
        self.revoked_count += 1

    cdef void _stall(
        self, Side *me, int64_t start, int64_t end, int32_t kind, int64_t episode
    ) noexcept nogil:
        """Lengthen the side's current stall, or write it out and start another."""
        cdef Stall *last = &me.stall
        if not start or end <= start:
            return
        if last.end == start and last.kind != OWN_TIME:
            if last.kind == kind and last.episode == episode:
                last.end = end
                return
            # The burst that ends a stall counts with it, while it is a twentieth of it at most.
            me.absorbed += end - start
            if kind in (BANDWIDTH, OWN_TIME) and 20 * me.absorbed < end - last.start:
                last.end = end
                return
        if is_worth_a_row(last):
            self.stalls[self.stall_count] = last[0]
            self.stall_count += 1
        last.start, last.end, last.kind, last.episode, me.absorbed = start, end, kind, episode, 0


def last_stalls(Connection[::1] closed):
    found = np.empty(2 * closed.shape[0] + 1, STALL)
    cdef Stall[::1] stalls = found
    cdef Py_ssize_t row, count = 0
    for row in range(closed.shape[0]):
        settle_end(&closed[row])
        stalls[count] = closed[row].client.stall
        count += is_worth_a_row(&stalls[count])
        stalls[count] = closed[row].server.stall
        count += is_worth_a_row(&stalls[count])
    return found[:count]


cdef inline void settle_end(Connection *own) noexcept nogil:
    cdef Side *client = &own.client
    cdef Side *server = &own.server
    server.undelivered += undelivered(server, client)
    # A server that has acknowledged the start of a request is there, and can be reached.
    own.is_unheard = is_repeating_in_vain(client) and client.acked_ts <= server.data_ts
    own.is_stuck = is_repeating_in_vain(client) and not own.is_unheard
    own.is_stuck |= is_repeating_in_vain(server)
    # A short hole at the end is more likely a farewell that the capture missed.
    if own.ended_ts and server.acked and server.missing >= SHORT_SEGMENT and open_holes(server):
        own.is_stuck = True


cdef inline bint is_repeating_in_vain(Side *me) noexcept nogil:
    return me.unproved_resends >= VAIN_REPEATS and me.acked <= me.episode_start


cdef inline int64_t full_episode(Side *me, Side *peer, Packet *packet, int32_t kind) noexcept nogil:
    """Return the episode of a stall at a full window. It is revoked if the window soon grows."""
    if kind != WINDOW_LIMITED:
        return 0
    if not me.full_episode or packet.ts - me.full_ts > TUNING_ROUND_TRIPS * (me.rtt + peer.rtt):
        me.full_episode, me.full_ts, me.full_width = packet.row + 1, packet.ts, me.widest
    return me.full_episode


cdef inline bint is_in_mid_reply(Side *me, Side *peer) noexcept nogil:
    """Some servers end every connection with a reset, but only after the reply's last segment."""
    return not me.stall.is_client and me.has_more and 0 < peer.fresh_ts < me.data_ts


cdef inline bint is_worth_a_row(Stall *stall) noexcept nogil:
    return stall.kind != OWN_TIME and stall.end - stall.start >= SHORTEST_STALL


cdef inline int64_t port_of(int64_t end) noexcept nogil:
    return (end & 0xFFFFF) - 1


cdef inline int port_class(int64_t port) noexcept nogil:
    return (port >= WELL_KNOWN_PORTS) + (port >= FIRST_EPHEMERAL_PORT)


cdef inline void start_side(Side *side, int64_t end, int64_t id, bint is_client) noexcept nogil:
    side.address, side.port = end >> 20, port_of(end)
    side.point = side.scale = side.rtt = UNKNOWN
    side.stall.connection, side.stall.is_client = id, is_client


cdef inline (Side *, Side *) sides(Connection *own, int64_t src) noexcept nogil:
    """Return a packet's sender, and its receiver."""
    if own.client.address == src >> 20 and own.client.port == port_of(src):
        return &own.client, &own.server
    return &own.server, &own.client


cdef inline bint is_reopened(Connection *own, Packet *packet, int64_t src) noexcept nogil:
    """A SYN starts a new connection on the same ports, unless it repeats this one's."""
    if own.protocol != TCP or packet.flags & (SYN | ACK) != SYN:
        return False
    cdef Side *me = sides(own, src)[0]
    if me.syn_ts:
        return packet.seq != <uint32_t>me.first
    # Both ends may open at once.
    return not own.opened_ts or own.established_ts or own.ended_ts


cdef inline void shake_hands(Connection *own, Side *me, Side *peer, Packet *packet) noexcept nogil:
    """Time each half of the round trip from the last attempt before its answer."""
    if own.established_ts:
        return
    if packet.flags & SYN:
        own.syn_repeats += me.syn_ts != 0 and packet.ts - me.syn_ts >= LEAST_RTO
        if not packet.flags & ACK:
            own.opened_ts = own.opened_ts or packet.ts
        elif peer.syn_ts and me.rtt == UNKNOWN:
            me.rtt = packet.ts - peer.syn_ts
        me.syn_ts = packet.ts
    elif packet.flags & ACK and me == &own.client and peer.syn_ts:
        own.established_ts, me.rtt = packet.ts, packet.ts - peer.syn_ts
        own.rtt = UNKNOWN if peer.rtt == UNKNOWN else me.rtt + peer.rtt

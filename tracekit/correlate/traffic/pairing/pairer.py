"""Pairing all protocols, and holding unfinished exchanges over from one window to the next."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.rows import NEVER, NO_ROWS, NONE, in_time_order, marked
from tracekit.correlate.traffic.builder import JourneyBuilder, JourneyWindow
from tracekit.correlate.traffic.drops import clear_answered
from tracekit.correlate.traffic.journeys import JourneyBatch, Outcome
from tracekit.correlate.traffic.packets import TCP, UDP
from tracekit.correlate.traffic.pairing.candidates import (
    LONGEST_WAIT,
    Candidates,
    PairedBy,
    Pairing,
    Roles,
)
from tracekit.correlate.traffic.pairing.datagrams import pair_by_id, pair_udp
from tracekit.correlate.traffic.pairing.messages import MessagePairer
from tracekit.correlate.traffic.pairing.turns import pair_tcp

# Unfinished exchanges that are held over: a quarter of a window.
_MOST_HELD = 1 << 16


@dataclass(frozen=True)
class Paired:
    """`exchanges` are finished, in order of `ids`, and refer to the journeys of `pool`."""

    pool: JourneyBatch
    exchanges: Candidates
    ids: Int64s
    # The journeys that will come again with the next window.
    is_held: Mask


class Pairer:
    """An exchange gets its id when its request is first seen, however much later it ends."""

    def __init__(self, builder: JourneyBuilder, messages: MessagePairer) -> None:
        self._builder, self._messages = builder, messages
        self._roles = Roles()
        self._held: JourneyBatch | None = None
        self._next_id = 1
        self.doubtful_count = 0

    def finish(self) -> Paired | None:
        """Settle whatever is still held."""
        held = self._held
        return self.pair(None) if held and len(held.journeys) else None

    def pair(self, window: JourneyWindow | None) -> Paired:
        """The window's journeys end the pool. Without one, nothing more will come."""
        pool, end, new_count = self._held, NEVER, 0
        if window:
            pool = pool.then(window.batch) if pool else window.batch
            end, new_count = window.end, len(window.batch.journeys)
        assert pool is not None
        journeys = pool.journeys
        has_repairs = self._builder.packet_reader.connections.has_retransmissions
        parsed = self._messages.pair(pool, window, has_repairs)
        found = self._with_unparsed(parsed, pool)
        self.doubtful_count += found.doubtful_count
        candidates = found.candidates
        got_through = (candidates.first_reply != NONE) & (candidates.protocol != PairedBy.TCP)
        clear_answered(journeys, candidates.first_request[got_through])
        is_held = self._choose_held(pool, candidates, end)
        ids = self._number(pool, candidates, candidates.is_request | is_held, new_count)
        is_held &= ids != NONE
        self._messages.settle(ids[: len(parsed.candidates)], is_held[: len(parsed.candidates)])
        exchange = journeys.conclusions.exchange
        exchange[found.members] = ids[found.owners]
        exchange[candidates.first_request] = ids
        answered = candidates.first_reply != NONE
        exchange[candidates.first_reply[answered]] = ids[answered]

        held = _key_journeys(pool, found, is_held)
        self._held = pool.only(np.flatnonzero(held))
        keeps_id = marked(len(journeys), candidates.first_request[is_held])[held]
        self._held.journeys.conclusions.exchange[~keeps_id] = NONE
        # The id was only reserved, in case the service turns out to answer.
        exchange[candidates.first_request[~candidates.is_request]] = NONE
        exchange[found.members[~candidates.is_request[found.owners]]] = NONE
        done = np.flatnonzero(candidates.is_request & ~is_held & (ids != NONE))
        done = done[in_time_order(ids[done])]
        return Paired(pool, candidates[done], ids[done], held)

    def _with_unparsed(self, parsed: Pairing, pool: JourneyBatch) -> Pairing:
        protocols = pool.journeys.content.protocol[~pool.journeys.is_parsed]
        if not len(protocols):
            return parsed
        is_group = self._builder.is_group()
        found = [parsed, pair_by_id(pool, is_group)]
        if (protocols == UDP).any():
            found.append(pair_udp(pool, is_group, self._roles))
        if (protocols == TCP).any():
            found.append(pair_tcp(pool, self._roles))
        offsets = np.cumsum([0] + [len(each.candidates) for each in found])
        return Pairing(
            Candidates.joined([each.candidates for each in found]),
            np.concatenate([each.members for each in found]),
            np.concatenate([each.owners + at for each, at in zip(found, offsets, strict=False)]),
            sum(each.doubtful_count for each in found),
            parsed.pinned,
        )

    def _choose_held(self, pool: JourneyBatch, candidates: Candidates, end: int) -> Mask:
        rows = np.flatnonzero(candidates.is_open) if end != NEVER else NO_ROWS
        latest = np.maximum(candidates.last_request[rows], candidates.last_reply[rows])
        recent = pool.journeys.ts[latest] >= end - LONGEST_WAIT
        rows, latest = rows[recent], latest[recent]
        # A flood of one-way packets must not crowd out real requests.
        return marked(
            len(candidates), rows[np.lexsort((latest, candidates.is_request[rows]))[-_MOST_HELD:]]
        )

    def _number(
        self, pool: JourneyBatch, candidates: Candidates, wanted: Mask, new_count: int
    ) -> Int64s:
        """A held request has its id already. One that has none would come out of order."""
        journeys = pool.journeys
        ids = candidates.id.copy()
        new = np.flatnonzero(wanted & (candidates.first_request >= len(journeys) - new_count))
        requests = candidates.first_request[new]
        starts = pool.stops.first_ts[journeys.first_stop[requests] + journeys.entry[requests]]
        ids[new[in_time_order(starts)]] = np.arange(self._next_id, self._next_id + len(new))
        self._next_id += len(new)
        return ids


def _key_journeys(pool: JourneyBatch, found: Pairing, is_held: Mask) -> Mask:
    """Mark the journeys from which the held exchanges can be made again."""
    held = found.candidates[is_held]
    members = found.members[is_held[found.owners]]
    dropped = members[pool.journeys.conclusions.outcome[members] == Outcome.DROPPED]
    ends = held.first_request, held.last_request, held.first_reply, held.last_reply
    rows = np.concatenate([*ends, dropped, found.pinned])
    return marked(len(pool.journeys), rows[rows != NONE])

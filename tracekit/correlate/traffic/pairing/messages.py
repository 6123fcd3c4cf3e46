"""Exchanges from the requests that were parsed. Each names four frames, which lead to journeys."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns._groups import order_by, running_max
from tracekit.columns.arrow import (
    Array,
    Int64s,
    Mask,
    codes_and_names,
    filtered,
    is_in,
    is_valid,
    labels,
    null_if_negative,
    to_numpy,
)
from tracekit.columns.groups import distinct_by_hash, find, highest
from tracekit.columns.rows import NEVER, NO_ROWS, NONE, Rows, lookup, marked
from tracekit.columns.strings import Names
from tracekit.correlate.traffic.builder import JourneyWindow
from tracekit.correlate.traffic.journeys import JourneyBatch, Journeys
from tracekit.correlate.traffic.lookalikes import LONGEST_HOP
from tracekit.correlate.traffic.packets import TCP, has_mark
from tracekit.correlate.traffic.pairing.candidates import Candidates, PairedBy, Pairing
from tracekit.correlate.traffic.points import Points
from tracekit.correlate.traffic.windows import Stream
from tracekit.model.catalog.network import Mark
from tracekit.model.catalog.spans import PATH_ID
from tracekit.model.tables import DerivedSink, Tables

_FRAMES = ("frame", "sent_frame", "reply_frame", "end_frame")
_COLUMNS = ["ts", "identity", "multiplexed", "expects_reply", "method", "name", "error", *_FRAMES]
# A source's number and a frame's fit one key.
_FRAME_BITS = 44
# Paths that hold names rather than numbers make an endpoint of each request.
_MOST_ENDPOINTS = 10_000


@dataclass(frozen=True)
class _Ends(Rows):
    """Where a request and its reply start and end, or `NONE`."""

    first_request: Int64s
    last_request: Int64s
    first_reply: Int64s
    last_reply: Int64s


@dataclass(frozen=True)
class _Messages(Rows):
    """`frames` are keys of sightings, and `journeys` their ids, as far as they have come by."""

    ts: Int64s
    identity: Int64s
    is_multiplexed: Mask
    frames: _Ends
    journeys: _Ends
    exchange: Int64s
    endpoint: Array
    error: Array


class MessagePairer:
    """`pair` and `settle` are called in turn, once for each window."""

    def __init__(self, tables: Tables, points: Points, sink: DerivedSink) -> None:
        self._sink, self._sources = sink, [source.name for source in points.sources]
        self.endpoints = Names()
        self._streams = [
            Stream(tables, "_requests", name, _read(tables, name, code, self.endpoints))
            for code, name in enumerate(self._sources)
        ]
        none, no_ends = np.zeros(0, np.bool_), _Ends(*[NO_ROWS] * 4)
        # Those whose first frame is yet to come, and those that are open exchanges.
        self._unseen = self._open = _Messages(
            NO_ROWS, NO_ROWS, none, no_ends, no_ends, *[NO_ROWS] * 3
        )
        # The requests that started in this window, in every capture, and each one's row of `_open`.
        self._started, self._rows = self._open, NO_ROWS
        self._connections = NO_ROWS

    def pair(self, pool: JourneyBatch, window: JourneyWindow | None, has_repairs: Mask) -> Pairing:
        """`has_repairs` tells for each connection whether a reply can outlast its last frame."""
        journeys = pool.journeys
        self._started, self._rows = self._started[:0], NO_ROWS
        if window and len(window.frames):
            self._advance(window)
        messages = self._open
        ends = _Ends(*(_rows_of(ids, journeys) for ids in vars(messages.journeys).values()))
        is_due = np.zeros(len(messages), np.bool_)
        for frames, rows in zip(vars(messages.frames).values(), vars(ends).values(), strict=True):
            is_due |= (frames != NONE) & (rows == NONE)
        first, content = ends.first_request, journeys.content
        self._connections = journeys.connection[first]
        is_tcp = content.protocol[first] == TCP
        last_request = np.maximum(ends.last_request, first)
        last_reply = ends.last_reply
        lasts = np.append(ends.last_request, last_reply)
        members, owners, repairs = _members(
            journeys,
            np.append(first, ends.first_reply),
            np.where(lasts == NONE, NEVER, lasts),
            np.tile(is_tcp & ~messages.is_multiplexed, 2),
        )
        repaired_request, repaired_reply = np.split(repairs, 2)
        is_in_time = (ends.first_reply == NONE) | (repaired_request < ends.first_reply)
        flows = content.flow[first]
        is_latest = marked(len(first), len(first) - 1 - distinct_by_hash(flows[::-1].copy())[1])
        candidates = Candidates(
            first,
            np.maximum(last_request, np.where(is_in_time, repaired_request, NONE)),
            ends.first_reply,
            np.where(last_reply == NONE, NONE, np.maximum(last_reply, repaired_reply)),
            np.where(is_tcp, PairedBy.TCP, PairedBy.DNS).astype(np.int8),
            np.ones(len(first), np.bool_),
            is_due | (is_latest & has_repairs[self._connections]),
            messages.exchange,
            messages.endpoint,
            messages.error,
        )
        pinned = np.concatenate(list(vars(ends[candidates.is_open]).values()))
        return Pairing(candidates, members, owners % max(len(first), 1), 0, pinned)

    def settle(self, ids: Int64s, is_held: Mask) -> None:
        """Take the id of each exchange that `pair` gave, and keep those that are held."""
        frames = self._started.frames.first_request
        self._sink.emit(
            "_request_exchanges",
            {
                "source": labels(frames >> _FRAME_BITS, self._sources),
                "frame": frames & (1 << _FRAME_BITS) - 1,
                "identity": self._started.identity,
                "exchange": ids[self._rows],
                "connection": null_if_negative(self._connections[self._rows]),
            },
        )
        self._open = replace(self._open, exchange=ids)[is_held]

    def _advance(self, window: JourneyWindow) -> None:
        """Find the frames that this window holds, and open the requests that start in it."""
        sightings = window.sightings
        until = int(sightings.ts.max()) + 1
        arrived = [part for stream in self._streams for part in stream.until(until)]
        messages = _Messages.joined([self._open, self._unseen, *arrived])
        seen = sightings.source.astype(np.int64) << _FRAME_BITS | window.frames
        seen[window.frames == NONE] = NEVER
        wanted = np.stack(list(vars(messages.frames).values()))
        found = find(wanted.ravel(), seen).reshape(wanted.shape)
        ids = np.stack(list(vars(messages.journeys).values()))
        ids = np.where(found == NONE, ids, window.batch.journeys.id[0] + sightings.journey[found])
        messages = replace(messages, journeys=_Ends(*ids))

        old, new = messages[: len(self._open)], messages[len(self._open) :]
        has_started = new.journeys.first_request != NONE
        self._unseen = new[~has_started & (new.ts >= window.end - LONGEST_HOP)]
        self._started = new = new[has_started]
        # Of the captures that saw a request, prefer one with its reply, and then the client's.
        position = sightings.position[found[0, len(old) :][has_started]]
        order = np.lexsort((position, new.frames.last_reply == NONE, new.journeys.first_request))
        groups, firsts = distinct_by_hash(new.journeys.first_request[order], new.identity[order])
        self._rows = np.empty(len(new), np.int64)
        self._rows[order] = len(old) + groups
        self._open = _Messages.joined([old, new[order[firsts]]])


def _read(tables: Tables, source: str, code: int, endpoints: Names) -> Iterator[_Messages]:
    for whole in tables.batches("_requests", _COLUMNS, source):
        counts = to_numpy(whole["expects_reply"], 0) | is_valid(whole["reply_frame"])
        counts &= is_valid(whole["ts"]) & ~is_in(whole["method"], "handshake")
        batch = filtered(whole, counts)
        frames = [to_numpy(batch[name]) for name in _FRAMES]
        unknown = np.full(len(batch), NONE)
        yield _Messages(
            to_numpy(batch["ts"]),
            to_numpy(batch["identity"]),
            to_numpy(batch["multiplexed"], 0),
            _Ends(*(np.where(each == NONE, NONE, code << _FRAME_BITS | each) for each in frames)),
            _Ends(*[unknown] * 4),
            unknown,
            _endpoints(batch["name"], endpoints),
            np.where(is_valid(batch["error"]), to_numpy(batch["error"], 0), NONE),
        )


def _endpoints(names: pa.DictionaryArray, known: Names) -> Array:
    """Number each request's endpoint. Past a limit, new ones are `NONE`."""
    texts = names.dictionary
    for _ in range(2):
        texts = pc.replace_substring_regex(texts, PATH_ID, r"/{id}\2")
    codes, templates = codes_and_names(texts)
    room, seen = _MOST_ENDPOINTS - len(known.all), set(known.all)
    wanted = seen.union([text for text in templates if text not in seen][: max(room, 0)])
    numbers = known.codes(text if text in wanted else None for text in templates)
    return lookup(lookup(numbers, codes), to_numpy(names.indices))


def _rows_of(ids: Int64s, journeys: Journeys) -> Int64s:
    return np.where(ids == NONE, NONE, np.searchsorted(journeys.id, ids))


def _last_started(flows: Array, firsts: Int64s, messages: Int64s, rows: Int64s) -> Int64s:
    """Return for each of `rows` the one of `messages` that last started in its flow, or `NONE`."""
    starting = np.full(len(flows) + 1, NONE)
    starting[firsts[messages]] = messages
    involved = np.flatnonzero(marked(len(flows), rows) | (starting[:-1] != NONE))
    groups, _ = distinct_by_hash(flows[involved])
    order = order_by(groups)
    involved, latest = involved[order], np.empty(len(flows), np.int64)
    own = np.where(starting[involved] == NONE, NONE, involved)
    latest[involved] = running_max(groups[order], own)
    return starting[latest[rows]]


def _members(
    journeys: Journeys, firsts: Int64s, lasts: Int64s, is_in_turn: Mask
) -> tuple[Int64s, Int64s, Int64s]:
    """Give each segment to the message that last started in its direction.

    Return the segments, each one's message, and for each message the last repair of its bytes.
    """
    content, messages = journeys.content, np.flatnonzero(is_in_turn & (firsts != NONE))
    rows = np.flatnonzero(journeys.is_parsed & (content.length > 0)) if len(messages) else NO_ROWS
    owners = _last_started(content.flow, firsts, messages, rows)
    rows, owners = rows[owners != NONE], owners[owners != NONE]
    last = np.minimum(lasts[owners], rows)
    is_inside = (content.seq[rows] - content.seq[last]).view(np.int32) < content.length[last]
    is_resent = has_mark(journeys.marks[rows], Mark.RESENT)
    kept = (rows == last) | (is_resent & is_inside)
    rows, owners = rows[kept], owners[kept]
    repairs = has_mark(journeys.marks[rows], Mark.REPAIR)
    return rows, owners, highest(owners[repairs], rows[repairs], len(firsts))

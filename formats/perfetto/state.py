"""What packets leave for later ones: interned text, defaults, clocks and tracks.

A first pass gathers all of it, each entry under the number of its packet. Tracks and clocks may be
described after their use, and with that any batch of events can be decoded by looking things up.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TracePacket, TrackDescriptor

from tracekit.columns.arrow import Array, Int64s, Mask, null_if_negative
from tracekit.columns.groups import hashed
from tracekit.columns.intervals import History
from tracekit.columns.rows import NO_ROWS, NONE, Rows, lookup
from tracekit.formats.perfetto.messages import Messages

# The tables of `InternedData` that track events refer to, and the field that holds their text.
_INTERNED = {
    "event_names": "name",
    "event_categories": "name",
    "debug_annotation_names": "name",
    "debug_annotation_string_values": "str",
}
_RARE = ("trace_packet_defaults", "clock_snapshot", "track_descriptor")


@dataclass(frozen=True)
class Places(Rows):
    """Where packets stand: on which sequence, and at which number in the file."""

    sequence: Int64s
    number: Int64s

    @classmethod
    def of(cls, packets: Messages, first: int) -> "Places":
        return cls(packets.number("trusted_packet_sequence_id"), first + np.arange(len(packets)))


class Entries:
    """Values that packets set for a key on their sequence, each until the next for that key."""

    def __init__(self) -> None:
        self._places, self._keys = [Places(NO_ROWS, NO_ROWS)], [NO_ROWS]
        self._history: History | None = None
        # The packet of each entry.
        self.numbers = NO_ROWS

    def add(self, places: Places, keys: Int64s | int = 0) -> None:
        self._places.append(places)
        self._keys.append(_scoped(places, keys))

    def at(self, places: Places, keys: Int64s | int = 0) -> Int64s:
        """Return the entry in force, counted in the order of adding; or `NONE`."""
        if self._history is None:
            self.numbers = Places.joined(self._places).number
            entries = np.arange(len(self.numbers))
            self._history = History(np.concatenate(self._keys), self.numbers, entries)
        return self._history.at(_scoped(places, keys), places.number)


def _scoped(places: Places, keys: Int64s | int) -> Int64s:
    return hashed(places.sequence, np.full(len(places), keys, np.int64)).view(np.int64)


class State:
    """`snapshots` and `descriptors` are parsed messages, the former with their places."""

    def __init__(self, batches: Iterable[Messages]) -> None:
        self.snapshots: list[tuple[Places, Any]] = []
        self.descriptors: dict[int, Any] = defaultdict(TrackDescriptor)
        self.defaults: list[Any] = []
        self.unparsed = self.drops = 0
        # A reset clears a sequence's state, or else says that packets were dropped.
        self._resets, self._defaults = Entries(), Entries()
        self._interned: dict[str, Entries] = defaultdict(Entries)
        self._clears: list[Mask] = [np.empty(0, np.bool_)]
        self._texts: dict[str, list[pa.Array]] = defaultdict(list)
        self._seen: set[int] = set()
        first = 0
        for packets in batches:
            self._add(packets, Places.of(packets, first))
            first += len(packets)
        self._is_clear = np.append(np.concatenate(self._clears), False)
        self._text = {
            table: pa.chunked_array(self._texts.pop(table, []), pa.string()).combine_chunks()
            for table in _INTERNED
        }

    def _add(self, packets: Messages, places: Places) -> None:
        clears = packets.number("sequence_flags") & TracePacket.SEQ_INCREMENTAL_STATE_CLEARED != 0
        clears |= packets.number("incremental_state_cleared") != 0
        # The recorder also says this of the first packet of each sequence.
        follows_drop = packets.number("previous_packet_dropped") != 0
        sequences, firsts = np.unique(places.sequence, return_index=True)
        new = firsts[~np.isin(sequences, list(self._seen))]
        self.drops += int(follows_drop.sum() - follows_drop[new].sum())
        self._seen.update(sequences.tolist())
        self._resets.add(places[clears | follows_drop])
        self._clears.append(clears[clears | follows_drop])

        holders, interned = packets.messages("interned_data")
        for table, field in _INTERNED.items():
            owners, entries = interned.messages(table)
            if len(entries):
                self._interned[table].add(places[holders[owners]], entries.number("iid"))
                self._texts[table].append(entries.text(field).dictionary_decode())
        is_rare = np.logical_or.reduce([packets.has(name) for name in _RARE])
        for row in np.flatnonzero(is_rare & (packets.number("machine_id") == 0)).tolist():
            try:
                self._add_rare(TracePacket.FromString(packets.encoded(row)), places, row)
            except DecodeError:
                self.unparsed += 1

    def _add_rare(self, packet: Any, places: Places, row: int) -> None:
        if packet.HasField("trace_packet_defaults"):
            self._defaults.add(places[row : row + 1])
            self.defaults.append(packet.trace_packet_defaults)
        if packet.HasField("clock_snapshot"):
            self.snapshots.append((places[row : row + 1], packet.clock_snapshot))
        if packet.HasField("track_descriptor"):
            # A descriptor may come again, with more in it or with less.
            uuid = signed(packet.track_descriptor.uuid)
            self.descriptors[uuid].MergeFrom(packet.track_descriptor)

    def generation(self, places: Places) -> Int64s:
        """Number the stretches of each sequence between two resets."""
        return self._resets.at(places)

    def is_complete(self, places: Places) -> Mask:
        """Tell whether a sequence's state was cleared, with no packet dropped since."""
        complete: Mask = self._is_clear[self.generation(places)]
        return complete

    def defaults_at(self, places: Places) -> Int64s:
        """Return the index in `defaults` of those in force, or `NONE`."""
        return self._since_reset(self._defaults, places, 0)

    def interned(self, table: str, places: Places, iids: Int64s) -> pa.Array:
        """Return the text that each id stands for. An unknown one is null."""
        entries = self._since_reset(self._interned[table], places, iids)
        return self._text[table].take(null_if_negative(entries))

    def _since_reset(self, entries: Entries, places: Places, keys: Int64s | int) -> Array:
        found, resets = entries.at(places, keys), self.generation(places)
        is_current = lookup(entries.numbers, found) >= lookup(self._resets.numbers, resets)
        return np.where(is_current, found, NONE)


def signed(number: int) -> int:
    """Spell a uint64 as a column of int64 holds it."""
    return number - (number >> 63 << 64)

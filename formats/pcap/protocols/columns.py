"""The columns of `packets` for one chunk, as the header decoders fill them in."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, Mask, labels, nullable
from tracekit.formats.binary.interning import Interner
from tracekit.formats.pcap.frames import ALL, Frames, Rows
from tracekit.formats.pcap.problems import BAD_HEADER
from tracekit.formats.pcap.protocols.cursor import Cursor
from tracekit.model.catalog.network import INNER_COLUMNS, INNERMOST_COLUMNS, PACKETS
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Values

NULL = -1
# A prime above every 24-bit id, so that two stacked ids give a number of their own.
_ID_BASE = 16_777_259
# Stands for the window scale -1, which would otherwise be `NULL`.
CUT_SCALE = 127
_DTYPES: dict[pa.DataType, type[np.integer]] = {
    pa.int8(): np.int8,
    pa.int16(): np.int16,
    pa.int64(): np.int64,
}
_PAYLOAD_PARTS = ("payload_start", "payload_length", "payload_captured")
_OF_LAST_IP_LAYER = [column.name for column in (*INNER_COLUMNS, *INNERMOST_COLUMNS)]


class Flaw(NamedTuple):
    problem: Problem
    packets: int
    details: Mapping[str, object]


@dataclass(frozen=True)
class Payloads:
    """Each packet's innermost transport payload, as a range of the chunk's bytes.

    `captured` of its `lengths` bytes are there. All three are -1 where it was not reached.
    """

    starts: Int64s
    lengths: Int64s
    captured: Int64s


class PacketColumns:
    """Columns of numbers, filled in for some rows at a time. A later value replaces an earlier.

    Nothing is copied until a column is taken, and not then if one path set all of its rows.
    """

    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        # The ids in the address columns stand for its keys.
        self.addresses = Interner()
        self._pieces: defaultdict[str, list[tuple[Rows, Array | int]]] = defaultdict(list)
        self._flaws: list[tuple[int, Flaw]] = []
        # All the VLAN and tunnel ids of each packet, as one number. None until one has any.
        self.networks: Int64s | None = None

    def put(self, rows: Rows, **columns: Array | int) -> None:
        """Set columns to numbers that are not negative, or to `NULL`."""
        if isinstance(rows, slice) or len(rows):
            for name, values in columns.items():
                self._pieces[name].append((rows, values))

    def put_layer(self, cursor: Cursor, **columns: Array | int) -> None:
        """Set columns of the cursor's IP layer: the outer ones, or the `inner_` ones."""
        prefix = "inner_" if cursor.inner else ""
        self.put(cursor.rows, **{prefix + name: values for name, values in columns.items()})

    def put_network(self, cursor: Cursor, ids: Array) -> None:
        """Note the id of a VLAN or a tunnel. 0 is none: such a tag only gives a priority."""
        if self.networks is None:
            self.networks = np.zeros(len(self.frames), np.int64)
        outer = self.networks[cursor.rows]
        stacked = (outer * _ID_BASE + ids) & np.iinfo(np.int64).max
        self.networks[cursor.rows] = np.where(ids, stacked, outer)

    def put_vlan(self, cursor: Cursor, ids: Array) -> None:
        """Note a tag. In `vlan`, unlike other columns, an earlier value stays."""
        self._pieces["vlan"].insert(0, (cursor.rows, ids))
        self.put_network(cursor, ids)

    def put_payload(self, cursor: Cursor) -> Int64s:
        """Note that the rest of each packet is payload, and return its stated length."""
        lengths = cursor.stated_end - cursor.at
        parts = cursor.at, lengths, np.maximum(cursor.captured_end - cursor.at, 0)
        self.put(cursor.rows, **dict(zip(_PAYLOAD_PARTS, parts, strict=True)))
        return lengths

    def forget_inner(self, rows: Rows) -> None:
        """Clear what describes the innermost layer, because a deeper one has turned up."""
        stale = [name for name in (*_OF_LAST_IP_LAYER, *_PAYLOAD_PARTS) if name in self._pieces]
        self.put(rows, **dict.fromkeys(stale, NULL))

    def require(self, cursor: Cursor, sound: Mask) -> Cursor:
        """Keep the packets whose header is `sound`, and count the others."""
        rest = cursor.where(sound)
        if rest is not cursor:
            self.flag(BAD_HEADER, cursor.where(~sound).rows)
        return rest

    def flag(self, problem: Problem, rows: Rows, **details: object) -> None:
        numbers = np.arange(len(self.frames)) if isinstance(rows, slice) else rows
        frame = self.frames.first_frame + int(numbers.min())
        self._flaws.append((frame, Flaw(problem, len(numbers), {"frame": frame, **details})))

    def flaws(self) -> list[Flaw]:
        """List what was flagged, in order of the first frame affected."""
        return [flaw for _, flaw in sorted(self._flaws, key=lambda entry: entry[0])]

    def take(self, name: str, dtype: type[np.integer] = np.int64) -> Array | None:
        """Remove a column and return it, with `NULL` for unset rows. None if all are unset."""
        pieces = self._pieces.pop(name, [])
        if not pieces:
            return None
        rows, values = pieces[-1]
        if rows is ALL and isinstance(values, np.ndarray):
            return values.astype(dtype, copy=False)
        column = np.full(len(self.frames), NULL, dtype)
        for rows, values in pieces:
            # Indexed assignment is much slower when it also has to cast.
            column[rows] = np.asarray(values, dtype)
        return column

    def take_labels(self, name: str, names: Sequence[str] | pa.Array) -> Values:
        """Remove a column of codes and return it as text."""
        match self._pieces.get(name):
            case [*_, (slice(), int(code))] if code != NULL:
                del self._pieces[name]
                return names[code]
        codes = self.take(name, np.int32)
        return None if codes is None or codes.max() < 0 else labels(codes, names)

    def take_numbers(self) -> dict[str, Values]:
        """Remove all remaining columns and return those with a value, in their declared types."""
        columns: dict[str, Values] = {}
        for name in list(self._pieces):
            declared = PACKETS.schema.field(name).type
            values = self.take(name, _DTYPES.get(declared, np.int32))
            if values is not None and (valid := values >= 0).any():
                if name == "_tcp_scale":
                    values[values == CUT_SCALE] = -1
                columns[name] = nullable(values > 0 if declared == pa.bool_() else values, valid)
        return columns

    def take_payloads(self) -> Payloads:
        parts = (self.take(name) for name in _PAYLOAD_PARTS)
        return Payloads(*(np.full(len(self.frames), NULL) if p is None else p for p in parts))

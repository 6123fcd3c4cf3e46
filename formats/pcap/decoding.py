"""Turning a chunk of frames into the columns of `packets`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, labels, nullable, to_numpy
from tracekit.formats.pcap._ranges import address_text, hash_ranges
from tracekit.formats.pcap.frames import ALL, Direction, Frames, Rows, groups, within
from tracekit.formats.pcap.protocols.columns import Flaw, PacketColumns, Payloads
from tracekit.formats.pcap.protocols.dissect import dissect
from tracekit.model.catalog.network import FINGERPRINT_BYTES, LEAD_BITS, LEAD_BYTES, PROTOCOLS
from tracekit.model.reading import Columns, Values

_ADDRESS_COLUMNS = ("src", "dst", "inner_src", "inner_dst")
_DIRECTIONS = [Direction.IN.name.lower(), Direction.OUT.name.lower()]


@dataclass(frozen=True)
class Decoded:
    """A chunk's rows. `payloads` lie in `frames.data`, for whatever reads streams from them."""

    frames: Frames
    columns: Columns
    payloads: Payloads
    interfaces: Sequence[tuple[str, Rows]]
    flaws: Sequence[Flaw]

    def numbers(self, name: str) -> Array:
        """Return a numeric column, or the codes of a column of addresses. Unknown is -1."""
        column = self.columns.get(name, -1)
        if isinstance(column, int | np.ndarray):
            return np.broadcast_to(column, len(self.frames))
        return to_numpy(column.indices if isinstance(column, pa.DictionaryArray) else column)

    def innermost(self, name: str) -> Array:
        """Return the `numbers` of a column for each packet's innermost IP layer."""
        outer = self.numbers(name)
        if "inner_src" not in self.columns:
            return outer
        return np.where(self.numbers("inner_src") >= 0, self.numbers(f"inner_{name}"), outer)


def decode(frames: Frames) -> Decoded:
    """Decode every header. It shares nothing between calls, so any thread may run it."""
    found = dissect(frames)
    payloads = found.take_payloads()
    interfaces = list(_name_interfaces(frames, found))
    columns: dict[str, Values] = {
        "raw_ts": nullable(frames.times, frames.timed),
        "frame": np.arange(frames.first_frame, frames.first_frame + len(frames)),
        "len": frames.wire_len,
        "cap_len": frames.cap_len,
        "interface": _interface_column(interfaces, len(frames)),
        "protocol": found.take_labels("protocol", list(PROTOCOLS)),
        "direction": found.take_labels("direction", _DIRECTIONS),
        "_fingerprint": _fingerprints(frames, payloads),
        "_segment": 0 if found.networks is None else found.networks,
        "_lead": _leads(frames, payloads),
    }
    addresses = _address_names(found)
    columns |= {name: found.take_labels(name, addresses) for name in _ADDRESS_COLUMNS}
    columns |= found.take_numbers()
    present = {name: values for name, values in columns.items() if values is not None}
    return Decoded(frames, present, payloads, interfaces, found.flaws())


def _name_interfaces(frames: Frames, found: PacketColumns) -> Iterator[tuple[str, Rows]]:
    """A capture on `any` is divided by the interface index that SLL2 gives each packet."""
    indices = found.take("interface_index")
    for interface in frames.interfaces:
        if indices is None:
            yield interface.name, interface.rows
            continue
        for index, rows in groups(indices[interface.rows]):
            name = interface.name if index < 0 else f"{interface.name}@if{index}"
            yield name, within(interface.rows, rows)


def _interface_column(interfaces: Sequence[tuple[str, Rows]], count: int) -> Values:
    if len(interfaces) == 1 and interfaces[0][1] is ALL:
        return interfaces[0][0]
    codes = np.full(count, -1, np.int32)
    names: dict[str, int] = {}
    for name, rows in interfaces:
        codes[rows] = names.setdefault(name, len(names))
    return labels(codes, list(names))


def _address_names(found: PacketColumns) -> pa.Array:
    offsets, text = address_text(*found.addresses.keys())
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))


def _fingerprints(frames: Frames, payloads: Payloads) -> Values:
    hashed = np.minimum(payloads.lengths, FINGERPRINT_BYTES)
    known = (hashed >= 0) & (payloads.captured >= hashed)
    if not known.any():
        return None
    # An empty payload may start beyond the bytes that were captured.
    starts = np.minimum(payloads.starts, len(frames.data))
    return nullable(hash_ranges(frames.data, starts, hashed), known)


def _leads(frames: Frames, payloads: Payloads) -> Values:
    known = np.minimum(payloads.lengths, payloads.captured) >= LEAD_BYTES
    if not known.any():
        return None
    hashes = hash_ranges(frames.data, payloads.starts, np.full(len(known), LEAD_BYTES))
    return nullable(np.maximum((hashes >> 64 - LEAD_BITS).astype(np.int32), 1), known)

"""Cutting a trace into batches of packets, with compressed ones unpacked in their place."""

import io
import zlib
from collections.abc import Callable, Iterator
from typing import IO

import construct as c
import numpy as np
import zstandard
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from tracekit.formats.perfetto.messages import Messages

# A packet is held whole. Perfetto's own service keeps them far smaller.
MAX_PACKET_BYTES = 64 << 20

# A field takes 32 bytes once it is listed, and as little as 2 in the file.
_CHUNK_BYTES = 2 << 20
_PACKET_HEADER = c.Struct("tag" / c.Const(b"\x0a"), "length" / c.VarInt)
_LONGEST_HEADER_BYTES = 11
# The recorder writes this packet now and then, so that a reader can find its place again.
_SYNC_MARKER = bytes.fromhex("a20210" + "82477a76b28d42ba81dc33326d57a079")
_UNPACKERS: dict[str, Callable[[bytes], bytes]] = {
    "compressed_packets": lambda data: zlib.decompressobj().decompress(data, MAX_PACKET_BYTES),
    "zstd_compressed_packets": lambda data: (
        zstandard.ZstdDecompressor().stream_reader(data).read(MAX_PACKET_BYTES)
    ),
}

# Takes the offset of a damaged place, and what is wrong there.
OnDamage = Callable[[int, str], None]


def packet_batches(file: IO[bytes], on_damage: OnDamage) -> Iterator[Messages]:
    file.seek(0)
    for offset, packets in _chunks(file, on_damage):
        first = 0
        kinds = {name: packets.has(name) for name in _UNPACKERS}
        for row in np.flatnonzero(np.logical_or.reduce(list(kinds.values()))).tolist():
            name = next(name for name, rows in kinds.items() if rows[row])
            if first < row:
                yield packets.take(np.arange(first, row))
            first = row + 1
            yield from _unpacked(packets.take(np.array([row])), name, offset, on_damage)
        if first < len(packets):
            yield packets.take(np.arange(first, len(packets))) if first else packets


def _unpacked(packet: Messages, name: str, offset: int, on_damage: OnDamage) -> Iterator[Messages]:
    def inside(_: int = 0, reason: str = "") -> None:
        on_damage(offset, "compressed packets after it do not unpack")

    try:
        data = _UNPACKERS[name](packet.message(name).encoded(0))
    except (zlib.error, zstandard.ZstdError):
        inside()
    else:
        yield from (packets for _, packets in _chunks(io.BytesIO(data), inside))


def _chunks(file: IO[bytes], on_damage: OnDamage) -> Iterator[tuple[int, Messages]]:
    """Yield the sound packets of each chunk, with the chunk's offset."""
    offset, size = 0, _CHUNK_BYTES
    while data := file.read(size):
        trace = Messages(
            Trace.DESCRIPTOR, np.frombuffer(data, np.uint8), *np.array([[0], [len(data)]])
        )
        _, packets = trace.messages("packet")
        starts, ends = packets.starts, packets.ends
        # Packets lie back to back. Any other field between them means that the place is lost.
        gaps = starts - np.append(0, ends[:-1])
        is_lost = gaps > _LONGEST_HEADER_BYTES
        count = int(np.append(is_lost, True).argmax())
        if count:
            is_sound = packets.is_sound[:count]
            for start in starts[:count][~is_sound].tolist():
                on_damage(offset + start, "a packet does not parse")
            is_whole = is_sound.sum() == len(packets)
            yield offset, packets if is_whole else packets.take(np.flatnonzero(is_sound))
            offset, size = offset + int(ends[count - 1]), _CHUNK_BYTES
        elif len(data) == size < (needed := _packet_size(data)) <= MAX_PACKET_BYTES:
            size = needed
        else:
            on_damage(offset, _why_no_packet(_packet_size(data), len(data) < size))
            offset = _after_next_marker(file, offset + 1)
        file.seek(offset)


def _packet_size(data: bytes) -> int:
    """Return the size that the first packet claims, or 0 if none starts there."""
    stream = io.BytesIO(data[:_LONGEST_HEADER_BYTES])
    try:
        return int(_PACKET_HEADER.parse_stream(stream).length) + stream.tell()
    except c.ConstructError:
        return 0


def _why_no_packet(size: int, is_at_end: bool) -> str:
    if size > MAX_PACKET_BYTES and not is_at_end:
        return f"a packet is above the limit of {MAX_PACKET_BYTES >> 20} MiB"
    return "no whole packet starts there"


def _after_next_marker(file: IO[bytes], offset: int) -> int:
    """Return where packets start again, or else the end of the file."""
    while True:
        file.seek(offset)
        data = file.read(_CHUNK_BYTES)
        if (found := data.find(_SYNC_MARKER)) >= 0:
            return offset + found + len(_SYNC_MARKER)
        if len(data) < _CHUNK_BYTES:
            return offset + len(data)
        offset += len(data) - len(_SYNC_MARKER)

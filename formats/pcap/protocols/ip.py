"""IPv4, IPv6 and their extension headers."""

from collections.abc import Mapping
from dataclasses import replace

import construct as c
import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.binary.layout import fields_of, size_of
from tracekit.formats.pcap.protocols import layouts, numbers
from tracekit.formats.pcap.protocols.columns import PacketColumns
from tracekit.formats.pcap.protocols.cursor import WORD_BYTES, Cursor, Steps, kept
from tracekit.formats.pcap.protocols.numbers import Header

# Fragment offsets and most extension headers count in these.
OCTET_GROUP = 8
JUMBO_OPTION = 0xC2
# No packet is longer, and a length that a damaged file claims must fit `payload_len`.
MAX_PACKET_BYTES = (1 << 31) - 1


def either_version(cursor: Cursor, found: PacketColumns) -> Steps:
    versions = cursor.read(layouts.IP_VERSION)["version"]
    found.require(cursor, np.isin(versions, list(numbers.IP_VERSIONS)))
    return cursor.branch(versions, numbers.IP_VERSIONS)


def ipv4(cursor: Cursor, found: PacketColumns) -> Steps:
    header = cursor.read(layouts.IPV4)
    versions, words, lengths, ids = header.columns("version", "header_words", "total_len", "id")
    sizes = words * WORD_BYTES
    # Segmentation offload and BIG TCP leave the length 0. The packet then fills its frame.
    unstated = lengths == 0
    ends = cursor.at + lengths
    if unstated.any():
        ends[unstated] = cursor.stated_end[unstated]
    sound = (versions == 4) & (sizes >= size_of(layouts.IPV4))
    sound &= unstated | (lengths >= sizes)
    cursor = _enter(found.require(cursor.ending_at(ends), sound), layouts.IPV4, found)
    found.put_layer(cursor, ip_id=kept(ids, sound))
    return _first_fragments(cursor, layouts.IPV4, kept(sizes, sound), numbers.IPV4_PROTOCOLS, found)


def ipv6(cursor: Cursor, found: PacketColumns) -> Steps:
    cursor = found.require(cursor, cursor.read(layouts.IPV6)["version"] == 6)
    cursor = _enter(cursor, layouts.IPV6, found)
    header, rest = cursor.read(layouts.IPV6), cursor.past(layouts.IPV6)
    protocols, lengths = header["protocol"], header["payload_len"]
    if not lengths.all():
        lengths = np.where(lengths == 0, _long_payload(rest, protocols), lengths)
    found.put_layer(cursor, ip_proto=protocols)
    return _carried(rest.ending_at(rest.at + lengths), protocols, numbers.IPV6_PROTOCOLS, found)


def _long_payload(cursor: Cursor, protocols: Array) -> Array:
    """Return the length in the jumbo option, or without one, that of the rest of the frame."""
    jumbo = cursor.read(layouts.JUMBO_EXTENSION)
    has_option = (protocols == numbers.HOP_BY_HOP) & cursor.holds(layouts.JUMBO_EXTENSION)
    has_option &= jumbo["option"] == JUMBO_OPTION
    stated = np.minimum(jumbo["payload_len"], MAX_PACKET_BYTES)
    return np.where(has_option, stated, cursor.stated_end - cursor.at)


def extension(cursor: Cursor, found: PacketColumns) -> Steps:
    return _past_extension(cursor, OCTET_GROUP, found)


def authentication(cursor: Cursor, found: PacketColumns) -> Steps:
    return _past_extension(cursor, WORD_BYTES, found)


def _past_extension(cursor: Cursor, unit: int, found: PacketColumns) -> Steps:
    """An extension's size leaves out its first eight bytes."""
    header = cursor.read(layouts.EXTENSION)
    protocols = header["protocol"]
    found.put_layer(cursor, ip_proto=protocols)
    rest = cursor.skip(header["size"] * np.int64(unit) + OCTET_GROUP)
    return _carried(rest, protocols, numbers.IPV6_PROTOCOLS, found)


def fragment(cursor: Cursor, found: PacketColumns) -> Steps:
    layout = layouts.FRAGMENT_EXTENSION
    found.put_layer(cursor, ip_id=cursor.read(layout)["id"])
    return _first_fragments(cursor, layout, size_of(layout), numbers.IPV6_PROTOCOLS, found)


def _enter(cursor: Cursor, layout: c.Struct, found: PacketColumns) -> Cursor:
    """Begin an IP layer, with the fields that both versions have."""
    ttl = cursor.read(layout)["ttl"].astype(np.int32)
    if cursor.inside_ip:
        found.forget_inner(cursor.rows)
    else:
        found.put(cursor.rows, ttl=ttl, _link_len=cursor.at - found.frames.starts[cursor.rows])
    cursor = replace(cursor, inside_ip=True, inner=cursor.inside_ip)
    found.put(cursor.rows, _ttl=ttl)
    src, dst = fields_of(layout)["src"], fields_of(layout)["dst"]
    sizes = np.full(len(cursor), src.size, np.int64)
    found.put_layer(
        cursor,
        src=found.addresses.intern(cursor.data, cursor.at + src.offset, sizes),
        dst=found.addresses.intern(cursor.data, cursor.at + dst.offset, sizes),
    )
    return cursor


def _first_fragments(
    cursor: Cursor,
    layout: c.Struct,
    sizes: Array | int,
    known: Mapping[int, Header],
    found: PacketColumns,
) -> Steps:
    """Go on past a header that can fragment. Only a packet's first piece has the next header."""
    header, rest = cursor.read(layout), cursor.skip(sizes)
    protocols, offsets, more = header.columns("protocol", "fragment_offset", "more_fragments")
    found.put_layer(cursor, ip_proto=protocols)
    first = offsets == 0
    is_piece = ~first | (more == 1)
    if is_piece.any():
        found.put(rest.where(is_piece).rows, _fragment_offset=offsets[is_piece] * OCTET_GROUP)
        found.put_payload(rest.where(~first))
    return _carried(rest.where(first), kept(protocols, first), known, found)


def _carried(
    cursor: Cursor, protocols: Array, known: Mapping[int, Header], found: PacketColumns
) -> Steps:
    """Send packets on to their protocol. All that an unknown one carries counts as payload."""
    steps = list(cursor.branch(protocols, known))
    if sum(len(step) for _, step in steps) < len(cursor):
        found.put_payload(cursor.where(~np.isin(protocols, list(known))))
        unopened = np.isin(protocols, numbers.UNOPENED_PROTOCOLS)
        steps.append((Header.UNOPENED, cursor.where(unopened)))
    return iter(steps)

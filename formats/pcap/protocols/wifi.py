"""802.11 data frames that are not encrypted, and the radio headers before them."""

import numpy as np

from tracekit.columns.arrow import Mask
from tracekit.formats.binary.layout import size_of
from tracekit.formats.pcap.protocols import layouts
from tracekit.formats.pcap.protocols.columns import PacketColumns
from tracekit.formats.pcap.protocols.cursor import WORD_BYTES, Cursor, Steps
from tracekit.formats.pcap.protocols.link import rounded_up
from tracekit.formats.pcap.protocols.numbers import LINK_TYPES, Header

DATA_FRAME = 2
BETWEEN_ACCESS_POINTS = 3
# Drivers add one presence word for each antenna.
MAX_PRESENCE_WORDS = 16


def radiotap(cursor: Cursor, found: PacketColumns) -> Steps:
    smallest = size_of(layouts.RADIOTAP) + size_of(layouts.RADIOTAP_PRESENT)
    cursor = found.require(cursor, cursor.read(layouts.RADIOTAP)["size"] >= smallest)
    padded, rest = _pads_header(cursor), cursor.skip(cursor.read(layouts.RADIOTAP)["size"])
    yield Header.WIFI, rest.where(~padded)
    yield Header.PADDED_WIFI, rest.where(padded)


def _pads_header(cursor: Cursor) -> Mask:
    """Read the radiotap flag which says that the 802.11 header is padded to whole words."""
    present = cursor.read(layouts.RADIOTAP_PRESENT, size_of(layouts.RADIOTAP))
    last_word = np.full(len(cursor), size_of(layouts.RADIOTAP))
    for _ in range(MAX_PRESENCE_WORDS):
        more = cursor.read(layouts.RADIOTAP_PRESENT, last_word)["more"]
        if not more.any():
            break
        last_word += more * size_of(layouts.RADIOTAP_PRESENT)
    fields, timer = last_word + size_of(layouts.RADIOTAP_PRESENT), size_of(layouts.RADIOTAP_TIMER)
    flags_at = np.where(present["timer"], rounded_up(fields, timer) + timer, fields)
    has_flags = (present["flags"] == 1) & (flags_at < cursor.read(layouts.RADIOTAP)["size"])
    padded: Mask = has_flags & (cursor.read(layouts.RADIOTAP_FLAGS, flags_at)["padded"] == 1)
    return padded


def ppi(cursor: Cursor, found: PacketColumns) -> Steps:
    cursor = found.require(cursor, cursor.read(layouts.PPI)["size"] >= size_of(layouts.PPI))
    header = cursor.read(layouts.PPI)
    return cursor.skip(header["size"]).branch(header["link_type"], LINK_TYPES)


def wifi(cursor: Cursor, found: PacketColumns, padded: bool = False) -> Steps:
    """Of an aggregate frame (A-MSDU), only the first packet is decoded."""
    control = cursor.read(layouts.WIFI_CONTROL)
    is_data = (control["version"] == 0) & (control["type"] == DATA_FRAME)
    is_data &= control["empty"] == 0
    yield Header.UNOPENED, cursor.where(is_data & (control["protected"] == 1))
    cursor = cursor.where(is_data & (control["protected"] == 0))
    cursor = found.require(cursor, cursor.holds(layouts.WIFI_DATA))
    header = cursor.read(layouts.WIFI_DATA)
    has_qos = header["qos"] == 1
    sizes = np.full(len(cursor), size_of(layouts.WIFI_DATA))
    sizes += (header["route"] == BETWEEN_ACCESS_POINTS) * size_of(layouts.WIFI_FOURTH_ADDRESS)
    aggregate = has_qos & (cursor.read(layouts.WIFI_QOS, sizes)["aggregate"] == 1)
    sizes += has_qos * size_of(layouts.WIFI_QOS)
    sizes += (has_qos & (header["order"] == 1)) * size_of(layouts.WIFI_HT_CONTROL)
    if padded:
        sizes = rounded_up(sizes, WORD_BYTES)
    sizes += aggregate * size_of(layouts.WIFI_SUBFRAME)
    yield Header.LLC, cursor.skip(sizes).where(header["fragment"] == 0)

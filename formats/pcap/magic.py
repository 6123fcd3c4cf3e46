"""The first bytes that tell the formats, their variants and their byte order apart."""

from typing import NamedTuple

SECTION_MAGIC = b"\x0a\x0d\x0d\x0a"
BYTE_ORDER_MAGIC = 0x1A2B3C4D
APPLICATION = "tracekit"
# Where the value of a section block's first option starts.
_FIRST_OPTION_AT = 28


class PcapVariant(NamedTuple):
    big_endian: bool
    ns_per_tick: int
    # Kuznetzov's "modified" format has a longer record header.
    modified: bool


PCAP_VARIANTS = {
    magic.to_bytes(4, order): PcapVariant(order == "big", ns_per_tick, modified)
    for magic, ns_per_tick, modified in (
        (0xA1B2C3D4, 1000, False),
        (0xA1B23C4D, 1, False),
        (0xA1B2CD34, 1000, True),
    )
    for order in ("little", "big")
}


def is_pcap(head: bytes) -> bool:
    return head[:4] in PCAP_VARIANTS


def is_pcapng(head: bytes) -> bool:
    """Text can start with the section magic, so the byte-order magic must follow if it fits."""
    marks = BYTE_ORDER_MAGIC.to_bytes(4, "little"), BYTE_ORDER_MAGIC.to_bytes(4, "big")
    return head.startswith(SECTION_MAGIC) and any(mark.startswith(head[8:12]) for mark in marks)


def is_ours(head: bytes) -> bool:
    """Our pcapng files name their application in their first option."""
    return head.startswith(f"{APPLICATION} ".encode(), _FIRST_OPTION_AT)

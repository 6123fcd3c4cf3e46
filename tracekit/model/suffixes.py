"""The suffixes of file names, as patterns. They only tidy names: formats are told by content."""

import re

COMPRESSED = "gz|zst|zstd|lz4|xz|bz2"
ARCHIVE = "tar|tgz|txz|tzst|zip"
PCAP = "pcapng|pcap|cap|dmp|ntar"
# `tcpdump -C` numbers its files after the suffix.
COUNTED_PCAP = rf"{PCAP}|pcap\d+"
CAPTURE = f"{COUNTED_PCAP}|data|bin"


def stem(name: str, *kinds: str) -> str:
    """Strip the suffixes of compression, and those of `kinds`."""
    return re.sub(rf"(?i)(?<=.)(\.({'|'.join((COMPRESSED, *kinds))}))+$", "", name)

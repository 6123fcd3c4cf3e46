"""Everything that the reader can report about a file and its packets."""

from tracekit.formats.pcap.limits import MAX_HEADERS, MAX_INTERFACES, MAX_OPTIONS, MAX_RECORD_BYTES
from tracekit.model.diagnostics import Problem

CUT_SHORT = Problem(
    "pcap_cut_short",
    "warning",
    "the last {size} bytes, from offset {offset}, hold no whole record: the file is cut short or "
    "damaged. Every packet before them was read; stop the capture before copying it",
)
DAMAGED = Problem(
    "pcap_damaged",
    "warning",
    "skipped {count} damaged bytes, the first at offset {offset}. Packets there are missing, and "
    "later frame numbers leave them out; copy the file again if you can",
)
RECORD_TOO_LARGE = Problem(
    "pcap_record_too_large",
    "warning",
    "the record at offset {offset} claims {size} bytes, above the record size limit of "
    f"{MAX_RECORD_BYTES >> 20} MiB, and was skipped. It is probably damaged",
)
BAD_BLOCK = Problem(
    "pcap_bad_block",
    "warning",
    "skipped {count} blocks that are too short for their content, the first at offset {offset}; "
    "copy the file again if you can",
)
UNKNOWN_VERSION = Problem(
    "pcap_unknown_version",
    "warning",
    "skipped {count} sections of pcapng version {version}, the first at offset {offset}; only "
    "version 1 is known",
)
SKIPPED_BLOCKS = Problem(
    "pcap_skipped_blocks",
    "info",
    "skipped {count} blocks that hold no packets, such as type {type:#x}",
)
UNKNOWN_INTERFACE = Problem(
    "pcap_unknown_interface",
    "warning",
    "{count} packets keep only their lengths, the first at offset {offset}: the description of "
    f"their interface is missing, follows damage or is past the limit of {MAX_INTERFACES} "
    "interfaces",
)
TOO_MANY_OPTIONS = Problem(
    "pcap_too_many_options",
    "warning",
    f"{{count}} blocks pass the limit of {MAX_OPTIONS} options; their later options were ignored",
)
UNTIMED = Problem(
    "pcap_untimed",
    "warning",
    "{count} packets are in simple packet blocks, which hold no time, so they cannot be placed on "
    "the timeline; record enhanced packet blocks instead",
)
TIME_OUT_OF_RANGE = Problem(
    "pcap_time_out_of_range",
    "warning",
    "{count} packets have a time outside the years 1677 to 2262, the first at offset {offset}; "
    "their time is null",
)
DROPPED = Problem(
    "pcap_dropped",
    "warning",
    "the capture missed {count} packets, first on {interface}; record with a larger buffer (-B), "
    "a shorter snap length (-s) or a filter",
)
UNKNOWN_LINK_TYPE = Problem(
    "pcap_unknown_link_type",
    "warning",
    "{count} packets have a link type that is not decoded, such as {link_type}; they keep their "
    "time and lengths. Capture on an Ethernet, IP or `any` interface for addresses and ports",
)
BAD_HEADER = Problem(
    "pcap_bad_header",
    "info",
    "{count} packets have a header that is malformed or cut off by the snap length, first in frame "
    "{frame}; the fields from there on are null",
)
UNOPENED = Problem(
    "pcap_unopened",
    "info",
    "{count} packets are in a tunnel or behind a tag that is encrypted or not decoded, first in "
    "frame {frame}; what they carry is left out. Capture where the traffic is not wrapped",
)
TOO_MANY_HEADERS = Problem(
    "pcap_too_many_headers",
    "warning",
    f"{{count}} packets pass the nesting limit of {MAX_HEADERS} headers, first in frame {{frame}}; "
    "the deeper headers were not decoded",
)

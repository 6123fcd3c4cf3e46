"""The pcap format: one header, then a record for each packet."""

from collections.abc import Iterator

import construct as c
import numpy as np

from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.layout import in_byte_order, offset_of, size_of
from tracekit.formats.binary.records import Records, parse
from tracekit.formats.pcap import layouts
from tracekit.formats.pcap._framing import PcapFramer
from tracekit.formats.pcap.frames import ALL, NS_PER_SECOND, Frames, InterfaceRows
from tracekit.formats.pcap.framing import whole_records
from tracekit.formats.pcap.limits import MAX_RECORD_BYTES
from tracekit.formats.pcap.magic import PCAP_VARIANTS, PcapVariant
from tracekit.model.reading import Sink


def read_frames(file: ByteFile, name: str, sink: Sink) -> Iterator[Frames]:
    """Yield the file's packets, as captured on an interface called `name`."""
    head = file.read(0, size_of(layouts.PCAP_HEADER))
    variant = PCAP_VARIANTS[head[:4]]
    header = parse(in_byte_order(layouts.PCAP_HEADER, variant.big_endian), head, "the file header")
    interface = InterfaceRows(name, header.link.link_type, ALL)
    layout = in_byte_order(
        layouts.MODIFIED_PCAP_RECORD if variant.modified else layouts.PCAP_RECORD,
        variant.big_endian,
    )
    frame = 1
    for chunk in whole_records(file, len(head), _framer(layout, variant), sink):
        records = Records(layout, chunk.data, chunk.starts)
        seconds, ticks, lengths = records.columns("seconds", "ticks", "len")
        times = seconds * np.int64(NS_PER_SECOND)
        times += ticks * np.int64(variant.ns_per_tick)
        starts = chunk.starts + size_of(layout)
        yield Frames(
            data=chunk.data,
            offset=chunk.offset,
            starts=starts,
            cap_len=chunk.ends - starts,
            wire_len=lengths.astype(np.int64),
            times=times,
            timed=None,
            interfaces=[interface],
            first_frame=frame,
            big_endian=variant.big_endian,
        )
        frame += len(records)


def _framer(layout: c.Struct, variant: PcapVariant) -> PcapFramer:
    return PcapFramer(
        header_size=size_of(layout),
        seconds_at=offset_of(layout, "seconds"),
        ticks_at=offset_of(layout, "ticks"),
        cap_len_at=offset_of(layout, "cap_len"),
        len_at=offset_of(layout, "len"),
        ticks_per_second=NS_PER_SECOND // variant.ns_per_tick,
        big_endian=variant.big_endian,
        max_size=MAX_RECORD_BYTES,
    )

"""Packet captures: pcap and pcapng. The decoder is imported only when a file needs it."""

from tracekit.formats.pcap.magic import is_pcap, is_pcapng
from tracekit.model.reading import Capture, Reader, Sink


def _read(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.pcap.reader import read

    read(capture, sink)


READERS: tuple[Reader, ...] = (Reader("pcap", is_pcap, _read), Reader("pcapng", is_pcapng, _read))

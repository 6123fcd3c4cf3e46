"""Packet captures: pcap and pcapng. The decoder is imported only when a file needs it."""

from pathlib import Path

from tracekit.formats.pcap.magic import is_ours, is_pcap, is_pcapng
from tracekit.model.reading import Capture, Reader, Sink
from tracekit.model.rotation import Ends


def _read(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.pcap.reader import read

    read(capture, sink)


def _ends(path: Path) -> Ends | None:
    from tracekit.formats.pcap.ends import read_ends

    return read_ends(path)


READERS: tuple[Reader, ...] = (
    Reader("pcap", is_pcap, _read, ends=_ends),
    Reader("pcapng", is_pcapng, _read, ends=_ends, is_ours=is_ours),
)

"""Reading a capture: frame it in order, decode its chunks in parallel, and emit their rows."""

import re
from pathlib import PurePosixPath

from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.records import MalformedError
from tracekit.formats.pcap import classic
from tracekit.formats.pcap.decoding import Decoded, decode
from tracekit.formats.pcap.frames import within
from tracekit.formats.pcap.magic import is_pcap
from tracekit.formats.pcap.ng import sections
from tracekit.formats.pcap.requests.rebuilding import Rebuilder
from tracekit.formats.pcap.throughput import Throughput
from tracekit.model.clocks import WALL_CLOCK
from tracekit.model.errors import InputError
from tracekit.model.parallel import ordered_map
from tracekit.model.reading import HEAD_BYTES, Capture, Sink

# `tcpdump -C` numbers its files after the suffix.
_SUFFIXES = re.compile(r"(?<=.)(\.(pcapng|pcap\d*|cap|dmp|ntar|gz|zst|zstd|xz))+$", re.IGNORECASE)


def read(capture: Capture, sink: Sink) -> None:
    """Emit the `packets`, `counters`, `losses` and `_requests` of a pcap or pcapng file."""
    sink.state_clock(WALL_CLOCK)
    name = _SUFFIXES.sub("", PurePosixPath(capture.source).name)
    throughput, requests = Throughput(), Rebuilder(sink)
    count = 0
    with ByteFile(capture.path) as file:
        container = classic if is_pcap(file.read(0, HEAD_BYTES)) else sections
        try:
            for decoded in ordered_map(decode, container.read_frames(file, name, sink)):
                _emit(decoded, throughput, sink)
                requests.add(decoded)
                count += len(decoded.frames)
        except MalformedError as error:
            advice = "copy or record the file again"
            raise InputError(capture.source, error.cause, advice, error.offset) from error
    throughput.emit(sink)
    requests.finish()
    sink.describe(count)


def _emit(decoded: Decoded, throughput: Throughput, sink: Sink) -> None:
    frames = decoded.frames
    sink.emit("packets", decoded.columns)
    for problem, count, details in decoded.flaws:
        sink.report(problem, count, **details)
    for name, rows in decoded.interfaces:
        if frames.timed is not None:
            rows = within(rows, frames.timed[rows].nonzero()[0])
        throughput.add(name, frames.times[rows], frames.wire_len[rows])

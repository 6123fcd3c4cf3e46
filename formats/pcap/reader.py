"""Reading a capture: frame it in order, decode its chunks in parallel, and emit their rows."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from tracekit.columns.arrow import Array
from tracekit.columns.parallel import ordered_map
from tracekit.errors import InputError
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.records import MalformedError
from tracekit.formats.pcap import classic
from tracekit.formats.pcap.decoding import Decoded, decode
from tracekit.formats.pcap.frames import Frames, within
from tracekit.formats.pcap.magic import is_pcap
from tracekit.formats.pcap.messages.rebuilding import Rebuilder, openings
from tracekit.formats.pcap.networks import Networks
from tracekit.formats.pcap.ng.drops import DropLedger
from tracekit.formats.pcap.throughput import Throughput
from tracekit.model.clocks import WALL_CLOCK
from tracekit.model.reading import HEAD_BYTES, Capture, Piece, Sink
from tracekit.model.suffixes import COUNTED_PCAP, stem


def read(capture: Capture, sink: Sink) -> None:
    """Emit the `packets`, `counters`, `losses` and `_requests` of a pcap or pcapng capture."""
    sink.state_clock(WALL_CLOCK)
    name = stem(capture.series or PurePosixPath(capture.source).name, COUNTED_PCAP)
    throughput, networks, requests = Throughput(), Networks(), Rebuilder(sink)
    ledgers: dict[str, DropLedger] = {}
    before = 0
    for piece in capture.pieces or [Piece(capture.source, capture.path, sink)]:
        if piece.gap:
            # A reply after the gap need not answer a request from before it.
            requests.finish()
            requests = Rebuilder(sink)
        count = 0
        for unlabelled, opens in _decoded(piece, name, ledgers):
            decoded = networks.label(unlabelled)
            _emit(decoded, throughput, piece.sink)
            requests.add(_numbered_on(decoded, before), opens)
            count += len(decoded.frames)
        piece.sink.describe(count)
        before += count
    throughput.emit(sink)
    requests.finish()


def read_frames(
    file: ByteFile, piece: Piece, name: str, ledgers: dict[str, DropLedger]
) -> Iterator[Frames]:
    """Yield the packets of a file of either format. `name` is for an interface without one."""
    if is_pcap(file.read(0, HEAD_BYTES)):
        return classic.read_frames(file, name, piece.sink)
    from tracekit.formats.pcap.ng import interfaces, sections

    return sections.read_frames(file, interfaces.Interfaces(name, piece.sink, ledgers), piece.sink)


def _decoded(
    piece: Piece, name: str, ledgers: dict[str, DropLedger]
) -> Iterator[tuple[Decoded, Array]]:
    with ByteFile(piece.path) as file:
        try:
            yield from ordered_map(_decode, read_frames(file, piece, name, ledgers))
        except MalformedError as error:
            advice = "copy or record the file again"
            raise InputError(piece.source, error.cause, advice, error.offset) from error


def _decode(frames: Frames) -> tuple[Decoded, Array]:
    decoded = decode(frames)
    return decoded, openings(decoded)


def _numbered_on(decoded: Decoded, before: int) -> Decoded:
    """Number the frames through the whole stream, as the correlators see them."""
    first = decoded.frames.first_frame + before
    return replace(decoded, frames=replace(decoded.frames, first_frame=first))


def _emit(decoded: Decoded, throughput: Throughput, sink: Sink) -> None:
    frames = decoded.frames
    sink.emit("packets", decoded.columns)
    for problem, count, details in decoded.flaws:
        sink.report(problem, count, **details)
    for name, rows in decoded.interfaces:
        if frames.timed is not None:
            rows = within(rows, frames.timed[rows].nonzero()[0])
        throughput.add(name, frames.times[rows], frames.wire_len[rows])

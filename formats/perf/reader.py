"""Reading a capture: a first pass over the file, then a second in time order."""

from contextlib import ExitStack
from functools import partial

from tracekit.columns.parallel import ordered_map
from tracekit.errors import InputError
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.perf.decoder import Decoder
from tracekit.formats.perf.first_pass import FirstPass
from tracekit.formats.perf.framing import Segment
from tracekit.formats.perf.header import read_header
from tracekit.formats.perf.metadata import Metadata, stated_clock
from tracekit.formats.symbols.resolver import SymbolResolver
from tracekit.model.reading import Capture, Piece, Sink


def read(capture: Capture, sink: Sink) -> None:
    with ExitStack() as files:
        pieces = capture.pieces or [Piece(capture.source, capture.path, sink)]
        opened = [files.enter_context(ByteFile(piece.path)) for piece in pieces]
        headers = [read_header(f, p.source, p.sink) for f, p in zip(opened, pieces, strict=True)]
        metadata = _merged([metadata for metadata, _ in headers])
        parts = [files.enter_context(ByteFile(path)) for path in capture.parts]
        first_pass = FirstPass(metadata, sink, files)
        for piece, (_, segment) in zip(pieces, headers, strict=True):
            before = first_pass.record_count
            first_pass.add_piece(segment, piece)
            for number, part in enumerate(parts):
                first_pass.add(Segment(part, f"part {number} of {capture.source}", 0, part.size))
            piece.sink.describe(first_pass.record_count - before, metadata.hostname)
        if first_pass.events is None:
            raise InputError(capture.source, "it declares no events", "record the file again")
        metadata.describe_events()
        sink.state_clock(stated_clock(metadata))

        resolver = SymbolResolver(capture, sink)
        resolve = partial(metadata.embedded_symbols.resolve, otherwise=resolver)
        decoder = Decoder(
            metadata, first_pass, first_pass.events, resolve, capture.kept_events, sink
        )
        windows = first_pass.index.windows()
        share, rest = divmod(sum(file.size for file in (*opened, *parts)), len(windows) + 1)
        sink.advance(share + rest)
        for decoded in ordered_map(decoder.decode, windows):
            decoder.emit(decoded)
            sink.advance(share)
        decoder.finish()
        resolver.finish()


def _merged(pieces: list[Metadata]) -> Metadata:
    """Each piece lists the build ids that it needs. One that is cut short lacks all features."""
    whole = next((metadata for metadata in pieces if metadata.hostname), pieces[0])
    for metadata in pieces:
        whole.build_ids |= metadata.build_ids
    return whole

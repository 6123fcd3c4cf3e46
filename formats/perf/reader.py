"""Reading a capture: a first pass over the file, then a second in time order."""

from contextlib import ExitStack
from functools import partial

from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.perf.clock import stated_clock
from tracekit.formats.perf.decoder import Decoder
from tracekit.formats.perf.framing import Segment
from tracekit.formats.perf.header import read_header
from tracekit.formats.perf.survey import Survey
from tracekit.formats.symbols.resolver import SymbolResolver
from tracekit.model.errors import InputError
from tracekit.model.parallel import ordered_map
from tracekit.model.reading import Capture, Sink


def read(capture: Capture, sink: Sink) -> None:
    with ExitStack() as files:
        main = files.enter_context(ByteFile(capture.path))
        metadata, segment = read_header(main, capture.source, sink)
        segments = [segment]
        for number, path in enumerate(capture.parts):
            part = files.enter_context(ByteFile(path))
            segments.append(Segment(part, f"part {number} of {capture.source}", 0, part.size))
        survey = Survey(metadata, sink, files)
        for segment in segments:
            survey.add(segment)
        if survey.events is None:
            raise InputError(capture.source, "it declares no events", "record the file again")
        metadata.describe_events()
        sink.describe(survey.record_count, metadata.hostname)
        sink.state_clock(stated_clock(metadata))

        resolver = SymbolResolver(capture, sink)
        resolve = partial(metadata.embedded_symbols.resolve, otherwise=resolver)
        decoder = Decoder(metadata, survey, survey.events, resolve, sink)
        windows = survey.index.windows()
        share, rest = divmod(sum(each.file.size for each in segments), len(windows) + 1)
        sink.advance(share + rest)
        for decoded in ordered_map(decoder.decode, windows):
            decoder.emit(decoded)
            sink.advance(share)
        decoder.finish()
        resolver.finish()

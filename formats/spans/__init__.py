"""Span files: OTLP, Jaeger and Zipkin. The decoders are imported only when a file needs them."""

from tracekit.formats.spans import recognition
from tracekit.model.catalog.spans import EXPORT_MARK
from tracekit.model.reading import Capture, Reader, Sink


def _reader(name: str) -> Reader:
    def read(capture: Capture, sink: Sink) -> None:
        from tracekit.formats.spans.reader import read

        read(name, capture, sink)

    def is_ours(head: bytes) -> bool:
        return name == "otlp" and EXPORT_MARK.encode() in head

    return Reader(name, lambda head: recognition.format_of(head) == name, read, is_ours=is_ours)


READERS: tuple[Reader, ...] = tuple(map(_reader, ("otlp", "jaeger", "zipkin")))

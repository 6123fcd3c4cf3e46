"""Reading a span file, an item at a time."""

from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any, BinaryIO

from tracekit.errors import InputError
from tracekit.formats.binary.json_items import MAX_ITEM_BYTES, Damage, json_items
from tracekit.formats.spans import jaeger, otlp_json, problems, recognition, zipkin
from tracekit.formats.spans.rows import SpanRows
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.reading import HEAD_BYTES, Capture, Sink

_LENGTH_BYTES = 4
_JSON_FORMATS = {"otlp": otlp_json, "jaeger": jaeger, "zipkin": zipkin}


def read(format_name: str, capture: Capture, sink: Sink) -> None:
    """Emit the file's `spans`. It is an error only if it has flaws and not one good span."""
    flaws = DiagnosticLog()
    rows = SpanRows(sink, flaws)
    with capture.path.open("rb") as file:
        done = 0
        for item, add_item in _items(format_name, file, capture.path.stat().st_size, flaws):
            try:
                if not isinstance(item, Damage):
                    add_item(item, rows)
                elif item.reason:
                    flaws.report(problems.DAMAGED, place=item.place, reason=item.reason)
                else:
                    flaws.report(problems.TOO_LARGE, place=item.place)
            except problems.MALFORMED as error:
                rows.reject(error)
            sink.advance(file.tell() - done)
            done = file.tell()
    rows.flush()
    for flaw in flaws:
        if not rows.count:
            raise InputError(capture.source, "it holds no span that can be read", flaw.message)
        sink.report(flaw.problem, flaw.count, **flaw.details)
    sink.describe(rows.count)


def _items(
    format_name: str, file: BinaryIO, size: int, flaws: DiagnosticLog
) -> Iterator[tuple[Any, Callable[[Any, SpanRows], None]]]:
    """Yield each item, with the function that adds its spans."""
    is_compressed = recognition.has_compressed_messages(file.read(HEAD_BYTES))
    file.seek(0)
    for part, length in _unpacked(file, flaws) if is_compressed else [(file, size)]:
        head = part.read(HEAD_BYTES)
        part.seek(0)
        if recognition.is_protobuf(head):
            from tracekit.formats.spans.otlp_protobuf import add_item, protobuf_items

            items = protobuf_items(part, length, recognition.has_length_prefixes(head), flaws)
            yield from ((item, add_item) for item in items)
        else:
            decoder = _JSON_FORMATS[format_name]
            yield from ((item, decoder.add_item) for item in json_items(part, decoder.LISTS))


def _unpacked(file: BinaryIO, flaws: DiagnosticLog) -> Iterator[tuple[BinaryIO, int]]:
    """Yield the content and size of each of the collector's compressed messages."""
    from zstandard import ZstdDecompressor, ZstdError

    decompressor = ZstdDecompressor()
    while prefix := file.read(_LENGTH_BYTES):
        place, length = f"offset {file.tell() - len(prefix)}", int.from_bytes(prefix)
        frame = file.read(min(length, MAX_ITEM_BYTES))
        if not frame or len(frame) < length:
            flaws.report(problems.DAMAGED, place=place, reason="no whole message starts there")
            return
        try:
            # `read` allocates all that it is asked for, so the limit is approached in steps.
            reader, content = decompressor.stream_reader(frame), BytesIO()
            while content.tell() <= MAX_ITEM_BYTES and content.write(reader.read(1 << 16)):
                pass
        except ZstdError:
            flaws.report(problems.DAMAGED, place=place, reason="a message does not unpack")
            continue
        if (size := content.tell()) > MAX_ITEM_BYTES:
            flaws.report(problems.TOO_LARGE, place=place)
        else:
            content.seek(0)
            yield content, size

"""Reading a span file, an item at a time."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from tracekit.errors import InputError
from tracekit.formats.binary.json_items import Damage, json_items
from tracekit.formats.spans import jaeger, otlp_json, problems, recognition, zipkin
from tracekit.formats.spans.rows import SpanRows
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.reading import HEAD_BYTES, Capture, Sink

_JSON_FORMATS = {"otlp": otlp_json, "jaeger": jaeger, "zipkin": zipkin}


def read(format_name: str, capture: Capture, sink: Sink) -> None:
    """Emit the file's `spans`. It is an error only if it has flaws and not one good span."""
    flaws = DiagnosticLog()
    rows = SpanRows(sink, flaws)
    with capture.path.open("rb") as file:
        items, add_item = _items(format_name, file, capture.path.stat().st_size, flaws)
        done = 0
        for item in items:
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
) -> tuple[Iterator[Any], Callable[[Any, SpanRows], None]]:
    head = file.read(HEAD_BYTES)
    file.seek(0)
    if recognition.is_protobuf(head):
        from tracekit.formats.spans.otlp_protobuf import add_item, protobuf_items

        return protobuf_items(file, size, recognition.has_length_prefixes(head), flaws), add_item
    decoder = _JSON_FORMATS[format_name]
    return json_items(file, decoder.LISTS), decoder.add_item

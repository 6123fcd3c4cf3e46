"""OTLP as protobuf: `TracesData`, or an export request, which is the same on the wire."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import construct as c
from google.protobuf.message import DecodeError
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans

from tracekit.formats.binary.json_items import MAX_ITEM_BYTES
from tracekit.formats.spans import problems
from tracekit.formats.spans.rows import Attributes, Event, Link, Origin, Span, SpanRows, real
from tracekit.model import span_ids
from tracekit.model.catalog.spans import SPAN_KINDS, SPAN_STATUSES
from tracekit.model.diagnostics import DiagnosticLog

# The collector's file exporter writes this before each `TracesData`.
_LIST_LENGTH = c.Int32ub
# Field 1 of `TracesData`: a `ResourceSpans` of this length follows.
_RESOURCE_HEADER = c.Struct("tag" / c.Const(b"\x0a"), "length" / c.VarInt)

_KIND_NAMES, _STATUS_NAMES = dict(enumerate(SPAN_KINDS, 1)), dict(enumerate(SPAN_STATUSES))


def protobuf_items(
    file: BinaryIO, size: int, prefixed: bool, flaws: DiagnosticLog
) -> Iterator[Any]:
    """Yield each resource with its spans. If `prefixed`, a length comes before each list."""
    list_end = 0 if prefixed else size
    while (offset := file.tell()) < size:
        place = f"offset {offset}"
        try:
            if offset >= list_end:
                list_end = _LIST_LENGTH.parse_stream(file) + file.tell()
                continue
            length = _RESOURCE_HEADER.parse_stream(file).length
        except c.ConstructError:
            length = size
        if length > size - file.tell():
            flaws.report(problems.DAMAGED, place=place, reason="no whole resource starts there")
            return
        if length > MAX_ITEM_BYTES:
            flaws.report(problems.TOO_LARGE, place=place)
            file.seek(file.tell() + length)
        else:
            try:
                yield ResourceSpans.FromString(file.read(length))
            except DecodeError:
                flaws.report(problems.DAMAGED, place=place, reason="a resource does not parse")


def add_item(item: Any, rows: SpanRows) -> None:
    resource = _attributes(item.resource.attributes)
    for group in item.scope_spans:
        scope = group.scope
        described = {"name": scope.name, "version": scope.version}
        origin = Origin(resource, {**described, "attributes": _attributes(scope.attributes)})
        rows.add(origin, group.spans, _span)


def _span(span: Any) -> Span:
    return Span(
        *_ids(span),
        span_ids.span_id(span.parent_span_id.hex()),
        span.name or None,
        _KIND_NAMES.get(span.kind),
        span.start_time_unix_nano or None,
        span.end_time_unix_nano or None,
        _STATUS_NAMES.get(span.status.code, "unset"),
        span.status.message or None,
        _attributes(span.attributes),
        [Event(e.time_unix_nano or None, e.name, _attributes(e.attributes)) for e in span.events],
        [Link(*_ids(link), _attributes(link.attributes)) for link in span.links],
        span.trace_state or None,
    )


def _ids(holder: Any) -> tuple[str | None, str | None]:
    return span_ids.trace_id(holder.trace_id.hex()), span_ids.span_id(holder.span_id.hex())


def _attributes(pairs: Iterable[Any]) -> Attributes:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(typed: Any) -> Any:
    match kind := typed.WhichOneof("value"):
        case "double_value":
            return real(typed.double_value)
        case "bytes_value":
            return base64.b64encode(typed.bytes_value).decode()
        case "array_value":
            return [_value(each) for each in typed.array_value.values]
        case "kvlist_value":
            return _attributes(typed.kvlist_value.values)
    return kind and getattr(typed, kind)

"""Jaeger's JSON, as its query API answers and as its UI saves it."""

from itertools import groupby
from typing import Any

from tracekit.formats.spans.rows import (
    KINDS,
    STATUSES,
    Event,
    Link,
    Origin,
    Span,
    SpanRows,
    interval_from_microseconds,
    nanoseconds,
    real,
    text,
)
from tracekit.model import span_ids

LISTS = ("data",)

_Object = dict[str, Any]


def add_item(trace: _Object, rows: SpanRows) -> None:
    """Add a trace. Its process ids mean nothing outside it, and a span may hold its own process."""
    trace = trace.get("data") or trace
    processes = trace.get("processes") or {}

    def process_of(span: object) -> _Object:
        found = isinstance(span, dict) and (
            span.get("process") or processes.get(str(span.get("processID")))
        )
        return found or {}

    for process, spans in groupby(trace.get("spans") or (), process_of):
        resource = {**_tags(process.get("tags")), "service.name": process.get("serviceName")}
        rows.add(Origin(resource), spans, _span)


def _span(span: _Object) -> Span:
    trace_id = span_ids.trace_id(span["traceID"])
    parent_id, links = _relatives(span, trace_id)
    tags = _tags(span.get("tags"))
    kind = str(tags.pop("span.kind", "")).lower()
    status = str(tags.pop("otel.status_code", "")).lower()
    if tags.get("error") in (True, "true"):
        status = "error"
    return Span(
        trace_id,
        span_ids.span_id(span["spanID"]),
        parent_id,
        text(span.get("operationName")),
        kind if kind in KINDS else None,
        *interval_from_microseconds(span.get("startTime"), span.get("duration")),
        status if status in STATUSES else "unset",
        text(tags.pop("otel.status_description", None)),
        tags,
        [_event(log) for log in span.get("logs") or ()],
        links,
    )


def _relatives(span: _Object, trace_id: str | None) -> tuple[str | None, list[Link]]:
    """The parent is the first `CHILD_OF` in the same trace, or else any reference in it."""
    links = [
        Link(
            span_ids.trace_id(reference["traceID"]),
            span_ids.span_id(reference["spanID"]),
            {"opentracing.ref_type": reference.get("refType", "CHILD_OF").lower()},
        )
        for reference in span.get("references") or ()
    ]
    near = [link for link in links if link.trace_id == trace_id]
    for link in near:
        if "child_of" in link.attributes.values():
            links.remove(link)
            return link.span_id, links
    stated = span_ids.span_id(span.get("parentSpanID") or "")
    return stated or (near[0].span_id if near else None), links


def _event(log: _Object) -> Event:
    fields = _tags(log.get("fields"))
    name = text(fields.pop("event", None)) or ""
    return Event(nanoseconds(log.get("timestamp"), 1000), name, fields)


def _tags(tags: list[_Object] | None) -> dict[str, Any]:
    return {tag["key"]: _value(tag) for tag in tags or ()}


def _value(tag: _Object) -> Any:
    """Integers too large for JavaScript are written as text."""
    value = tag.get("value")
    if value is not None and tag.get("type") == "int64":
        return int(value)
    return real(value) if value is not None and tag.get("type") == "float64" else value

"""OTLP as JSON, in the specification's spelling and in those that plain protobuf tools write."""

import base64
from collections.abc import Sequence
from functools import cache
from typing import Any

from tracekit.formats.spans.rows import (
    KINDS,
    STATUSES,
    Attributes,
    Event,
    Link,
    Origin,
    Span,
    SpanRows,
    nanoseconds,
    real,
    text,
)
from tracekit.model import span_ids

LISTS = ("resourceSpans", "resource_spans", "batches")

# Grafana Tempo and Jaeger's v3 API put the document inside one of these.
_WRAPPERS = ("trace", "result")
_Object = dict[str, Any]


def add_item(item: _Object, rows: SpanRows) -> None:
    """Add one resource's spans, or a whole document's. Logs and metrics hold none."""
    for wrapper in item.keys() & _WRAPPERS:
        add_item(item[wrapper], rows)
    for name in item.keys() & LISTS:
        for inner in item[name] or ():
            add_item(inner, rows)
    resource = _attributes(item.get("resource") or {})
    for group in _get(item, "scopeSpans") or _get(item, "instrumentationLibrarySpans") or ():
        scope = group.get("scope") or _get(group, "instrumentationLibrary") or {}
        described = {"name": text(scope.get("name")), "version": text(scope.get("version"))}
        origin = Origin(resource, {**described, "attributes": _attributes(scope)})
        rows.add(origin, group.get("spans") or (), _span)


def _span(span: _Object) -> Span:
    status = span.get("status") or {}
    return Span(
        span_ids.trace_id(_hex(span, "traceId")),
        span_ids.span_id(_hex(span, "spanId")),
        span_ids.span_id(_hex(span, "parentSpanId")),
        text(span.get("name")),
        _enumerated(span.get("kind"), KINDS),
        nanoseconds(_get(span, "startTimeUnixNano")),
        nanoseconds(_get(span, "endTimeUnixNano")),
        _enumerated(status.get("code"), STATUSES) or "unset",
        text(status.get("message")),
        _attributes(span),
        [_event(event) for event in span.get("events") or ()],
        [_link(link) for link in span.get("links") or ()],
        text(_get(span, "traceState")),
    )


def _event(event: _Object) -> Event:
    time = nanoseconds(_get(event, "timeUnixNano"))
    return Event(time, text(event.get("name")) or "", _attributes(event))


def _link(link: _Object) -> Link:
    ids = span_ids.trace_id(_hex(link, "traceId")), span_ids.span_id(_hex(link, "spanId"))
    return Link(*ids, _attributes(link))


def _hex(holder: _Object, key: str) -> str:
    """Base64 of 8 or 16 bytes always ends in padding, which tells it from hex."""
    given: str = _get(holder, key) or ""
    return base64.urlsafe_b64decode(given).hex() if given.endswith("=") else given


def _enumerated(value: int | str | None, names: Sequence[str | None]) -> str | None:
    """Read a number, or a name such as `SPAN_KIND_SERVER`."""
    if isinstance(value, str) and not value.isdecimal():
        name = value.rpartition("_")[2].lower()
        return name if name in names else None
    number = int(value or 0)
    return names[number] if 0 <= number < len(names) else None


def _attributes(holder: _Object, key: str = "attributes") -> Attributes:
    return {pair.get("key", ""): _value(pair.get("value")) for pair in holder.get(key) or ()}


def _value(typed: _Object | None) -> Any:
    for kind, value in (typed or {}).items():
        if value is None:
            continue
        match kind:
            case "intValue" | "int_value":
                return int(value)
            case "doubleValue" | "double_value":
                return real(value)
            case "arrayValue" | "array_value":
                return [_value(each) for each in value.get("values") or ()]
            case "kvlistValue" | "kvlist_value":
                return _attributes(value, "values")
        return value
    return None


def _get(holder: _Object, key: str) -> Any:
    return holder.get(key) or holder.get(_snake_case(key))


@cache
def _snake_case(key: str) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in key)

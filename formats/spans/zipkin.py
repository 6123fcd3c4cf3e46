"""Zipkin's v2 JSON: spans, or the lists of them that its API gives for a search."""

from functools import lru_cache
from typing import Any

from tracekit.formats.spans.rows import (
    KINDS,
    STATUSES,
    Event,
    Origin,
    Span,
    SpanRows,
    interval_from_microseconds,
    nanoseconds,
    text,
)
from tracekit.model import span_ids

LISTS = ()

_Object = dict[str, Any]
_REMOTE_ATTRIBUTES = {
    "serviceName": "peer.service",
    "ipv6": "network.peer.address",
    "ipv4": "network.peer.address",
    "port": "network.peer.port",
}


def add_item(item: _Object | list[_Object], rows: SpanRows) -> None:
    for span in item if isinstance(item, list) else [item]:
        local = (isinstance(span, dict) and span.get("localEndpoint")) or {}
        address = local.get("ipv4") or local.get("ipv6")
        rows.add(_origin(local.get("serviceName"), address, local.get("port")), [span], _span)


@lru_cache(maxsize=1024)
def _origin(service: str | None, address: str | None, port: int | None) -> Origin:
    resource = {"service.name": service, "host.ip": address, "network.local.port": port}
    return Origin({key: value for key, value in resource.items() if value})


def _span(span: _Object) -> Span:
    if "binaryAnnotations" in span:
        raise ValueError("it is in Zipkin's v1 format, and only v2 (/api/v2) is read")
    tags = dict(span.get("tags") or {})
    remote = span.get("remoteEndpoint") or {}
    tags = {name: remote[key] for key, name in _REMOTE_ATTRIBUTES.items() if remote.get(key)} | tags
    kind = str(span.get("kind")).lower()
    status = str(tags.pop("otel.status_code", "")).lower()
    return Span(
        span_ids.trace_id(span["traceId"]),
        span_ids.span_id(span["id"]),
        span_ids.span_id(span.get("parentId") or ""),
        text(span.get("name")),
        kind if kind in KINDS else None,
        *interval_from_microseconds(span.get("timestamp"), span.get("duration")),
        "error" if "error" in tags else status if status in STATUSES else "unset",
        text(tags.get("error")),
        tags,
        [
            Event(nanoseconds(note.get("timestamp"), 1000), text(note.get("value")) or "", {})
            for note in span.get("annotations") or ()
        ],
        shared=span.get("shared") is True,
    )

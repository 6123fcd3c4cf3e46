"""What the formats have in common: a span, its process, and the batches in which they leave."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from tracekit.formats.spans import problems
from tracekit.model.catalog.spans import (
    EXPORT_MARK,
    SPAN_KINDS,
    SPAN_STATUSES,
    SPANS,
    UNFINISHED_ATTRIBUTE,
)
from tracekit.model.clocks import WALL_CLOCK
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.reading import Sink

Attributes = Mapping[str, Any]

KINDS = (None, *SPAN_KINDS)
STATUSES = tuple(SPAN_STATUSES)

# Spans are Python objects until their batch leaves, at about 1 kB each.
_BATCH_SPANS = 1 << 15
_LATEST_NS = (1 << 63) - 1
# The first of these that a process has tells whose clock it read.
_HOST_KEYS = ("host.name", "hostname", "host.id", "k8s.node.name", "host.ip", "ip")
_SHARED_CLOCK = "other services"

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class Event(NamedTuple):
    time: int | None
    name: str
    attributes: Attributes


class Link(NamedTuple):
    trace_id: str | None
    span_id: str | None
    attributes: Attributes


@dataclass(slots=True)
class Span:
    """Times are Unix ns. Ids are spelt as `tracekit.model.span_ids` does."""

    trace_id: str | None
    span_id: str | None
    parent_id: str | None
    name: str | None
    kind: str | None
    start: int | None
    end: int | None
    status: str
    status_message: str | None
    attributes: Attributes
    events: Sequence[Event]
    links: Sequence[Link] = ()
    trace_state: str | None = None
    shared: bool = False


class Origin:
    """The process and the instrumentation that some spans come from."""

    def __init__(self, resource: Attributes, scope: Attributes | None = None) -> None:
        others = dict(resource)
        self.service = text(others.pop("service.name", None))
        self.resource = _to_json(others) if others else None
        stated = dict(scope or {})
        stated["attributes"] = {
            key: value for key, value in stated.get("attributes", {}).items() if key != EXPORT_MARK
        }
        scope = {key: value for key, value in stated.items() if value}
        self.scope = _to_json(scope) if scope else None
        host = next((others[key] for key in _HOST_KEYS if others.get(key)), None)
        self.clock = (self.service or "unknown") + (f"@{host}" if host else "")


class _Row(NamedTuple):
    raw_ts: int | None
    raw_end: int | None
    shared: bool
    trace_id: str
    span_id: str
    parent_id: str | None
    service: str | None
    name: str | None
    kind: str | None
    status: str
    status_message: str | None
    attributes: str
    events: str | None
    links: str | None
    resource: str | None
    scope: str | None
    trace_state: str | None


_COLUMNS = [name if name in SPANS.schema.names else f"_{name}" for name in _Row._fields]


class SpanRows:
    """Emits spans to `spans`, with a clock for each service on each host."""

    def __init__(self, sink: Sink, flaws: DiagnosticLog) -> None:
        self._flaws = flaws
        self._sink = sink
        self._rows: defaultdict[str, list[_Row]] = defaultdict(list)
        self._clocks: set[str] = set()
        self.count = 0

    def add(self, origin: Origin, items: Iterable[Any], parse: Callable[[Any], Span]) -> None:
        """Add the span that `parse` makes of each item, or count the item as malformed."""
        for item in items:
            try:
                row = self._row(origin, parse(item))
            except problems.MALFORMED as error:
                self.reject(error)
                continue
            self._rows[self._clock(origin)].append(row)
            self.count += 1
            if self.count % _BATCH_SPANS == 0:
                self.flush()

    def reject(self, error: Exception) -> None:
        reason = "a member has the wrong type"
        if isinstance(error, KeyError):
            reason = f"it has no {error}"
        elif isinstance(error, ValueError):
            reason = str(error)[:100]
        self._flaws.report(problems.BAD_SPANS, reason=reason)

    def flush(self) -> None:
        for clock, rows in self._rows.items():
            starts, ends, shared, *texts = zip(*rows, strict=True)
            arrays = [pa.array(starts, pa.int64()), pa.array(ends, pa.int64()), pa.array(shared)]
            arrays += map(_text_column, texts)
            self._sink.state_clock(WALL_CLOCK, clock)
            columns = dict(zip(_COLUMNS, arrays, strict=True))
            self._sink.emit("spans", {**columns, "_clock": clock}, clock)
        self._rows.clear()

    def _clock(self, origin: Origin) -> str:
        if origin.clock not in self._clocks:
            if len(self._clocks) == problems.MAX_CLOCKS:
                self._flaws.report(problems.TOO_MANY_CLOCKS)
                return _SHARED_CLOCK
            origin.clock = _encodable(origin.clock)
            self._clocks.add(origin.clock)
        return origin.clock

    def _row(self, origin: Origin, span: Span) -> _Row:
        if span.trace_id is None or span.span_id is None:
            raise ValueError("it has no trace id or no span id")
        start, end = span.start, span.end
        if span.attributes.get(UNFINISHED_ATTRIBUTE) is True:
            span.attributes = {
                k: v for k, v in span.attributes.items() if k != UNFINISHED_ATTRIBUTE
            }
            end = None
        if not (0 <= (start or 0) <= _LATEST_NS and 0 <= (end or 0) <= _LATEST_NS):
            raise ValueError("its time is outside the years 1970 to 2262")
        if start and end and end < start:
            self._flaws.report(problems.ENDS_EARLY)
            end = None
        events = [_event(event, start) for event in span.events]
        return _Row(
            start,
            end if start else None,
            span.shared,
            span.trace_id,
            span.span_id,
            span.parent_id,
            origin.service,
            span.name,
            span.kind,
            span.status,
            span.status_message,
            _to_json(span.attributes),
            _to_json(events) if events else None,
            _to_json([link._asdict() for link in span.links]) if span.links else None,
            origin.resource,
            origin.scope,
            span.trace_state,
        )


def text(value: object) -> str | None:
    return None if value in (None, "") else str(value)


def real(value: str | float) -> float | str:
    """JSON has no word for a number that is not finite, so that becomes text."""
    number = float(value)
    return number if math.isfinite(number) else str(number)


def nanoseconds(value: str | float | None, unit_ns: int = 1) -> int | None:
    """Read a time that is given as a number or as text. Every format writes 0 for unknown."""
    return length_ns(value, unit_ns) or None


def length_ns(value: str | float | None, unit_ns: int) -> int | None:
    if value is None or value == "":
        return None
    if isinstance(value, str):
        value = int(value) if value.isdecimal() else float(value)
    whole = int(value)
    return whole * unit_ns + round((value - whole) * unit_ns)


def interval_from_microseconds(start: Any, duration: Any) -> tuple[int | None, int | None]:
    start_ns, duration_ns = nanoseconds(start, 1000), length_ns(duration, 1000)
    return start_ns, None if start_ns is None or duration_ns is None else start_ns + duration_ns


def _event(event: Event, start: int | None) -> dict[str, Any]:
    when = {"offset_ns": event.time - start} if event.time and start else {"unix_ns": event.time}
    return {"name": event.name, "attributes": event.attributes, **when}


def _text_column(values: Sequence[str | None]) -> pa.Array:
    try:
        return pa.array(values, pa.string())
    except UnicodeError:
        return pa.array([value and _encodable(value) for value in values], pa.string())


def _encodable(value: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return value.encode(errors="replace").decode()

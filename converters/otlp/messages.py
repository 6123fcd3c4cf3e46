"""Rows of `spans` as OTLP messages."""

import base64
import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from tracekit.converters.otlp.rows import span_rows
from tracekit.errors import TracekitError
from tracekit.model.catalog.spans import (
    EXPORT_MARK,
    SPAN_KINDS,
    SPAN_STATUSES,
    UNFINISHED_ATTRIBUTE,
)
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import Tables
from tracekit.model.writing import Output, WriteOptions

BEFORE_1970 = Problem(
    "otlp_times_before_1970",
    "warning",
    "{count} spans start before 1970, which OTLP cannot hold, and are written without their times",
)
UNFINISHED = Problem(
    "otlp_spans_unfinished",
    "warning",
    "{count} spans have no end, such as requests that were never answered. OTLP requires one, so "
    f"they end where they start, and have the attribute `{UNFINISHED_ATTRIBUTE}`",
)
LONG_LINES = Problem(
    "otlp_long_lines",
    "warning",
    "{count} spans each need a line of over 1 MiB, which the collector cuts by default; raise its "
    "`max_log_size`, or write .otlp",
)

# A reader holds all of a resource's spans at once.
_SPANS_PER_MESSAGE = 4096
# The default of the collector's `otlpjsonfile` receiver. A span from packets takes about 700 bytes.
_LONGEST_LINE = 1 << 20
_SPANS_PER_LINE = 512
_KIND_NUMBERS = {kind: number for number, kind in enumerate(SPAN_KINDS, 1)}
_STATUS_NUMBERS = {status: number for number, status in enumerate(SPAN_STATUSES)}
_TRACE_ID_DIGITS = 32
_INTEGERS = range(-(1 << 63), 1 << 63)
_IDS = {"traceId", "spanId", "parentSpanId"}

_Row = dict[str, Any]


def write_protobuf(tables: Tables, output: Output, options: WriteOptions) -> None:
    for number, rows in enumerate(_batches(tables, output, _SPANS_PER_MESSAGE)):
        output.write(_document(rows, number == 0).SerializeToString())


def write_json(tables: Tables, output: Output, options: WriteOptions) -> None:
    for number, rows in enumerate(_batches(tables, output, _SPANS_PER_LINE)):
        _write_lines(rows, number == 0, output)


def _write_lines(rows: list[_Row], is_first: bool, output: Output) -> None:
    line = _json_line(_document(rows, is_first))
    if len(line) < _LONGEST_LINE or len(rows) == 1:
        output.report(LONG_LINES, len(line) >= _LONGEST_LINE)
        output.write(line)
    else:
        _write_lines(rows[: len(rows) // 2], is_first, output)
        _write_lines(rows[len(rows) // 2 :], False, output)


def _batches(tables: Tables, output: Output, most_spans: int) -> Iterator[list[_Row]]:
    if not tables.has_rows("spans"):
        raise TracekitError(
            "there are no spans to write as OTLP; they come from span files, and from captures of "
            "HTTP, gRPC, DNS, TLS or a database"
        )
    for batch in span_rows(tables):
        for start in range(0, len(batch), most_spans):
            rows = batch.slice(start, most_spans).to_pylist()
            output.report(BEFORE_1970, sum((row["ts"] or 0) < 0 for row in rows))
            output.report(UNFINISHED, sum(map(_is_unfinished, rows)))
            yield rows


def _document(rows: list[_Row], is_first: bool) -> Any:
    """Make a `TracesData` message. Written back to back, several read as one."""
    document = TracesData()
    for (service, resource), of_resource in groupby(rows, itemgetter("service", "resource")):
        group = document.resource_spans.add()
        named = {"service.name": service} if service else {}
        group.resource.SetInParent()
        _set_attributes(group.resource.attributes, named | json.loads(resource or "{}"))
        for scope, of_scope in groupby(of_resource, itemgetter("_scope")):
            stated = json.loads(scope or "{}")
            spans = group.scope_spans.add()
            spans.scope.name, spans.scope.version = (stated.get(k, "") for k in ("name", "version"))
            _set_attributes(spans.scope.attributes, stated.get("attributes", {}))
            for row in of_scope:
                _add_span(spans.spans, row)
    if is_first:
        first_scope = document.resource_spans[0].scope_spans[0].scope
        _set_attributes(first_scope.attributes, {EXPORT_MARK: True})
    return document


def _add_span(spans: Any, row: _Row) -> None:
    start = max(row["ts"] or 0, 0)
    span = spans.add(
        **_ids(row),
        parent_span_id=bytes.fromhex(row["parent_id"] or ""),
        trace_state=row["_trace_state"],
        name=row["name"],
        kind=_KIND_NUMBERS.get(row["kind"]),
        start_time_unix_nano=start,
        end_time_unix_nano=start and start + (row["dur"] or 0),
        status={"code": _STATUS_NUMBERS.get(row["status"]), "message": row["status_message"]},
    )
    _set_attributes(span.attributes, json.loads(row["attributes"]))
    if _is_unfinished(row):
        _set_attributes(span.attributes, {UNFINISHED_ATTRIBUTE: True})
    for event in json.loads(row["events"]) if row["events"] else ():
        time = start + event["offset_ns"] if "offset_ns" in event else event["unix_ns"]
        added = span.events.add(name=event["name"])
        added.time_unix_nano = min(max(time or 0, 0), _INTEGERS[-1])
        _set_attributes(added.attributes, event["attributes"])
    for link in json.loads(row["links"]) if row["links"] else ():
        _set_attributes(span.links.add(**_ids(link)).attributes, link["attributes"])


def _is_unfinished(row: _Row) -> bool:
    return row["dur"] is None and (row["ts"] or 0) > 0


def _ids(holder: _Row) -> _Row:
    return {
        "trace_id": bytes.fromhex((holder["trace_id"] or "").zfill(_TRACE_ID_DIGITS)),
        "span_id": bytes.fromhex(holder["span_id"] or ""),
    }


def _set_attributes(pairs: Any, attributes: Mapping[str, Any]) -> None:
    for key, value in attributes.items():
        _set_value(pairs.add(key=key).value, value)


def _set_value(typed: Any, value: object) -> None:
    match value:
        case bool():
            typed.bool_value = value
        case int() if value in _INTEGERS:
            typed.int_value = value
        case float():
            typed.double_value = value
        case str() | int():
            typed.string_value = str(value)
        case list():
            typed.array_value.SetInParent()
            for item in value:
                _set_value(typed.array_value.values.add(), item)
        case dict():
            typed.kvlist_value.SetInParent()
            _set_attributes(typed.kvlist_value.values, value)


def _json_line(document: Any) -> bytes:
    """Write OTLP's JSON, which unlike protobuf's has hex ids and numbers for enumerations."""
    tree = MessageToDict(document, use_integers_for_enums=True)
    for resource in tree["resourceSpans"]:
        for scope in resource["scopeSpans"]:
            for span in scope["spans"]:
                for holder in (span, *span.get("links", ())):
                    for key in _IDS & holder.keys():
                        holder[key] = base64.b64decode(holder[key]).hex()
    return json.dumps(tree, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"

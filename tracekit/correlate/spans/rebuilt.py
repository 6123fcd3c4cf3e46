"""The client's and the server's span of each call. Attributes follow OpenTelemetry's names."""

import json
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import as_text, is_in, is_valid, labels, nullable, to_numpy
from tracekit.columns.strings import joined
from tracekit.model.catalog.spans import SPAN_STATUSES

Calls = Mapping[str, pa.Array]

# A server's span fails by its protocol's rule. An HTTP client's also fails from this status on.
_FIRST_CLIENT_ERROR = 400
_IDS = {"client": ("span_id", "parent_id"), "server": ("server_id", "span_id")}

_HTTP = {"http.request.method": "method", "url.path": "target", "http.response.status_code": "code"}
_DATABASE = {"db.operation.name": "method", "db.response.status_code": "status"}
_PROTOCOL = "network.protocol.name"
_HTTP2 = {_PROTOCOL: "http", "network.protocol.version": "2"}
# For each application, its fixed attributes, and those that come from `_values`.
_ATTRIBUTES: dict[str, tuple[dict[str, str], dict[str, str]]] = {
    "HTTP/1": ({_PROTOCOL: "http"}, _HTTP),
    "HTTP/2": (_HTTP2, {**_HTTP, "error.type": "reset"}),
    "gRPC": (
        {**_HTTP2, "rpc.system": "grpc"},
        {
            "rpc.service": "service",
            "rpc.method": "procedure",
            "rpc.grpc.status_code": "grpc_status",
            "http.response.status_code": "code",
            "error.type": "reset",
        },
    ),
    "DNS": (
        {_PROTOCOL: "dns"},
        {"dns.question.type": "method", "dns.question.name": "target", "dns.response_code": "code"},
    ),
    "TLS": ({_PROTOCOL: "tls"}, {}),
    "Redis": ({"db.system.name": "redis"}, _DATABASE),
    "PostgreSQL": ({"db.system.name": "postgresql"}, _DATABASE),
    "MySQL": ({"db.system.name": "mysql"}, _DATABASE),
}


def rebuilt_spans(calls: Calls, machines: Mapping[str, str]) -> Iterator[dict[str, pa.Array]]:
    """Yield the columns of the clients' spans and of the servers', where no file has them."""
    common = {column: calls[column] for column in ("name", "trace_id", "exchange", "connection")}
    common["attributes"] = _attributes(calls, False)
    is_known, has_failed = is_valid(calls["error"]), to_numpy(calls["error"], False)
    is_refused = is_in(calls["application"], "HTTP/1", "HTTP/2")
    is_refused &= to_numpy(calls["code"]) >= _FIRST_CLIENT_ERROR
    for side, (span_id, parent_id) in _IDS.items():
        failed = has_failed | is_refused if side == "client" else has_failed
        own = {n: calls[f"{side}_{n}"] for n in ("ts", "dur", "raw_ts", "service", "source")}
        source = own["source"] = as_text(own["source"])
        names = [machines[each] for each in source.dictionary.to_pylist()]
        columns = common | own
        columns |= {"span_id": calls[span_id], "parent_id": calls[parent_id]}
        columns["kind"] = labels(np.zeros(len(failed)), [side])
        columns["status"] = labels(is_known * (1 + failed), list(SPAN_STATUSES))
        columns["machine"] = labels(to_numpy(source.indices), names)
        if side == "client" and calls["parent_inferred"].true_count:
            columns["attributes"] = _attributes(calls, calls["parent_inferred"])
        if (reported := calls[f"{side}_reported"]).true_count:
            columns = {name: values.filter(pc.invert(reported)) for name, values in columns.items()}
        yield columns


def _attributes(calls: Calls, inferred: pa.Array | bool) -> pa.Array:
    parts: list[pa.Array | str] = []
    for application, (fixed, varying) in _ATTRIBUTES.items():
        if (rows := is_in(calls["application"], application)).any():
            members = [joined(f',"{key}":', _values(calls, name)) for key, name in varying.items()]
            for member in json.dumps(fixed, separators=(",", ":"))[:-1], *members:
                parts.append(member if rows.all() else pc.if_else(nullable(rows), member, None))
    for side, end in ("client", "src"), ("server", "dst"):
        parts += [f',"{side}.address":"', calls[end], f'","{side}.port":']
        parts.append(_digits(calls[f"{end}_port"]))
    # A request of which nothing is known is named after its application.
    is_unnamed = pc.or_(
        pc.equal(calls["name"], calls["application"]), pc.equal(calls["application"], "TLS")
    )
    parts.append(pc.if_else(is_unnamed, ',"tracekit.timing_only":true', ""))
    parts.append(pc.if_else(inferred, ',"tracekit.parent_inferred":true}', "}"))
    return _any_of(*parts)


def _values(calls: Calls, name: str) -> pa.Array:
    """Return a column as JSON, or a part of one."""
    if name == "code":
        return _digits(calls["code"])
    if name in ("grpc_status", "reset"):
        status = calls["status"]
        is_number = pc.ascii_is_decimal(status)
        if name == "reset":
            return pc.if_else(is_number, None, _quoted(status))
        return _digits(pc.if_else(is_number, status, None).cast(pa.int32()))
    if name in ("service", "procedure"):
        parts = pc.extract_regex(calls["target"], "^/(?P<service>[^/]+)/(?P<procedure>[^/]+)$")
        return _quoted(pc.struct_field(parts, name))
    return _quoted(calls[name])


def _quoted(texts: pa.Array) -> pa.Array:
    """Write JSON strings. Few hold anything that must be escaped."""
    odd = pc.match_substring_regex(texts, r'["\\\x00-\x1f]').fill_null(False)
    escaped = [json.dumps(text, ensure_ascii=False) for text in texts.filter(odd).to_pylist()]
    quoted = joined('"', texts, '"')
    return pc.replace_with_mask(quoted, odd, pa.array(escaped)) if escaped else quoted


def _digits(values: pa.Array) -> pa.Array:
    return values.cast(pa.string())


def _any_of(*parts: pa.Array | str) -> pa.Array:
    """Join the parts that are not null."""
    return pc.binary_join_element_wise(*parts, "", null_handling="replace")

"""The client's and the server's span of each call. Attributes follow OpenTelemetry's names."""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import (
    as_text,
    codes_and_names,
    is_in,
    is_valid,
    labels,
    nullable,
    to_numpy,
)
from tracekit.columns.strings import joined
from tracekit.model.catalog.spans import SPAN_STATUSES

Calls = Mapping[str, pa.Array]

# A server's span fails by its protocol's rule. An HTTP client's also fails from this status on.
_FIRST_CLIENT_ERROR = 400
_SIDES = ("client", "server")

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


def rebuilt_spans(calls: Calls, machines: Mapping[str, str]) -> dict[str, pa.Array]:
    """Return the columns of each call's client span and server span, where no file has them."""
    count = len(calls["name"])
    is_reported = np.stack([to_numpy(calls[f"{side}_reported"]) for side in _SIDES], axis=1)
    call, side = np.nonzero(~is_reported)

    def column(client: pa.Array, server: pa.Array | None = None) -> pa.Array:
        values = client if server is None else pa.concat_arrays([client, server])
        values = as_text(values) if values.type == pa.string() else values
        return values.take(nullable(call if server is None else call + count * side))

    columns = {name: column(calls[name]) for name in ("name", "trace_id", "exchange", "connection")}
    for name in "ts", "dur", "raw_ts", "service", "source":
        columns[name] = column(calls[f"client_{name}"], calls[f"server_{name}"])
    columns["span_id"] = column(calls["span_id"], calls["server_id"])
    columns["parent_id"] = column(calls["parent_id"], calls["span_id"])
    plain, inferred = _attributes(calls, False), calls["parent_inferred"]
    columns["attributes"] = (
        column(_attributes(calls, inferred), plain) if inferred.true_count else column(plain)
    )
    is_refused = is_in(calls["application"], "HTTP/1", "HTTP/2")
    is_refused &= to_numpy(calls["code"]) >= _FIRST_CLIENT_ERROR
    has_failed = to_numpy(calls["error"], False)[call] | is_refused[call] & (side == 0)
    codes, sources = codes_and_names(columns["source"])
    return columns | {
        "kind": labels(side, _SIDES),
        "status": labels(is_valid(calls["error"])[call] * (1 + has_failed), list(SPAN_STATUSES)),
        "machine": labels(codes, [machines[source] for source in sources]),
    }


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

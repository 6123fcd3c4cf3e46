"""The client's and the server's span of each call. Attributes follow OpenTelemetry's names."""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import (
    Mask,
    codes_and_names,
    is_in,
    is_valid,
    labels,
    nullable,
    plain,
    to_numpy,
)
from tracekit.columns.strings import encoded, hashed_text, joined, known_joined, of_each_text
from tracekit.model.catalog.spans import SPAN_STATUSES

Calls = Mapping[str, pa.Array]

# A server's span fails by its protocol's rule. An HTTP client's also fails from this status on.
_FIRST_CLIENT_ERROR = 400
_SIDES = ("client", "server")
_RPC_PATH = "^/(?P<service>[^/]+)/(?P<procedure>[^/]+)$"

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
        values = client if server is None else _one_after_another(client, server)
        values = encoded(values) if values.type == pa.string() else values
        return values.take(nullable(call if server is None else call + count * side))

    columns = {name: column(calls[name]) for name in ("name", "trace_id", "exchange", "connection")}
    for name in "ts", "dur", "raw_ts", "service", "source":
        columns[name] = column(calls[f"client_{name}"], calls[f"server_{name}"])
    columns["span_id"] = column(calls["span_id"], calls["server_id"])
    columns["parent_id"] = column(calls["parent_id"], calls["span_id"])
    stated = _attributes(calls, np.zeros(count, np.bool_))
    inferred = to_numpy(calls["parent_inferred"])
    columns["attributes"] = (
        column(_attributes(calls, inferred), stated) if inferred.any() else column(stated)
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


def _one_after_another(first: pa.Array, second: pa.Array) -> pa.Array:
    both = [first, second] if first.type == second.type else [plain(first), plain(second)]
    return pa.concat_arrays(both)


def _attributes(calls: Calls, inferred: Mask) -> pa.Array:
    parts: list[pa.Array | str] = []
    for application, (fixed, varying) in _ATTRIBUTES.items():
        if (rows := is_in(calls["application"], application)).any():
            parts.append(_only(rows, json.dumps(fixed, separators=(",", ":"))[:-1]))
            for key, name in varying.items():
                parts.append(joined(_only(rows, f',"{key}":'), _values(calls, name)))
    for side, end in ("client", "src"), ("server", "dst"):
        parts += [f',"{side}.address":"', calls[end], f'","{side}.port":', calls[f"{end}_port"]]
    # A request of which nothing is known is named after its application.
    is_unnamed = hashed_text(calls["name"]) == hashed_text(calls["application"])
    is_unnamed |= is_in(calls["application"], "TLS")
    parts.append(_only(is_unnamed, ',"tracekit.timing_only":true'))
    return known_joined(*parts, _only(inferred, ',"tracekit.parent_inferred":true'), "}")


def _only(rows: Mask, text: str) -> pa.Array:
    return labels(np.where(rows, 0, -1), [text])


def _values(calls: Calls, name: str) -> pa.Array:
    """Return a column as JSON, or a part of one."""
    if name == "code":
        return calls["code"]
    if name in ("grpc_status", "reset"):
        status = plain(calls["status"])
        is_number = pc.ascii_is_decimal(status)
        if name == "reset":
            return pc.if_else(is_number, None, _quoted(status))
        return pc.if_else(is_number, status, None).cast(pa.int32())
    if name in ("service", "procedure"):
        return of_each_text(
            lambda paths: _quoted(pc.struct_field(pc.extract_regex(paths, _RPC_PATH), name)),
            calls["target"],
        )
    return of_each_text(_quoted, calls[name])


def _quoted(texts: pa.Array) -> pa.Array:
    """Write JSON strings. Few hold anything that must be escaped."""
    odd = pc.match_substring_regex(texts, r'["\\\x00-\x1f]').fill_null(False)
    escaped = [json.dumps(text, ensure_ascii=False) for text in texts.filter(odd).to_pylist()]
    quoted = joined('"', texts, '"')
    return pc.replace_with_mask(quoted, odd, pa.array(escaped)) if escaped else quoted

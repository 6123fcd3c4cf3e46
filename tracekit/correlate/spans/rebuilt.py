"""The client's and the server's span of each call. Attributes follow OpenTelemetry's names."""

import json
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import as_text, is_in, labels, to_numpy
from tracekit.columns.strings import joined
from tracekit.model.catalog.spans import SPAN_STATUSES

Calls = Mapping[str, pa.Array]

# Only a client counts a 4xx status as an error. In DNS, every code but 0 is one.
_FIRST_ERROR = {"client": 400, "server": 500}
_IDS = {"client": ("span_id", "parent_id"), "server": ("server_id", "span_id")}
_ATTRIBUTES = {
    "HTTP": ("http.request.method", "url.path", "http.response.status_code"),
    "DNS": ("dns.question.type", "dns.question.name", "dns.response_code"),
}


def rebuilt_spans(calls: Calls, machines: Mapping[str, str]) -> Iterator[dict[str, pa.Array]]:
    """Yield the columns of the clients' spans and of the servers', where no file has them."""
    protocol = calls["protocol"]
    is_http, is_dns = is_in(protocol, "HTTP"), is_in(protocol, "DNS")
    prefix = pc.if_else(is_http, None, joined(protocol, " "))
    name = _any_of(prefix, joined(calls["method"], " "), calls["target"])
    common = {"name": pc.ascii_rtrim(name, " "), "attributes": _attributes(calls, False)}
    common |= {column: calls[column] for column in ("trace_id", "exchange")}
    codes = to_numpy(calls["code"])
    for side, (span_id, parent_id) in _IDS.items():
        failed = codes >= np.where(is_dns, 1, _FIRST_ERROR[side])
        own = {n: calls[f"{side}_{n}"] for n in ("ts", "dur", "raw_ts", "service", "source")}
        source = own["source"] = as_text(own["source"])
        names = [machines[each] for each in source.dictionary.to_pylist()]
        columns = common | own
        columns |= {"span_id": calls[span_id], "parent_id": calls[parent_id]}
        columns["kind"] = labels(np.zeros(len(codes)), [side])
        columns["status"] = labels((codes >= 0) * (1 + failed), list(SPAN_STATUSES))
        columns["machine"] = labels(to_numpy(source.indices), names)
        if side == "client" and calls["parent_inferred"].true_count:
            columns["attributes"] = _attributes(calls, calls["parent_inferred"])
        if (reported := calls[f"{side}_reported"]).true_count:
            columns = {name: values.filter(pc.invert(reported)) for name, values in columns.items()}
        yield columns


def _attributes(calls: Calls, inferred: pa.Array | bool) -> pa.Array:
    protocol = calls["protocol"]
    parts: list[pa.Array | str] = ['{"network.protocol.name":"', pc.ascii_lower(protocol), '"']
    is_read = np.zeros(len(protocol), np.bool_)
    values = joined('"', calls["method"], '"'), _quoted(calls["target"]), _digits(calls["code"])
    for name, keys in _ATTRIBUTES.items():
        if (rows := is_in(protocol, name)).any():
            is_read |= rows
            for key, value in zip(keys, values, strict=True):
                member = joined(f',"{key}":', value)
                parts.append(member if rows.all() else pc.if_else(rows, member, None))
    for side, end in ("client", "src"), ("server", "dst"):
        parts += [f',"{side}.address":"', calls[end], f'","{side}.port":']
        parts.append(_digits(calls[f"{end}_port"]))
    parts.append(pc.if_else(is_read, "", ',"tracekit.timing_only":true'))
    parts.append(pc.if_else(inferred, ',"tracekit.parent_inferred":true}', "}"))
    return _any_of(*parts)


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

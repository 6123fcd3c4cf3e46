"""What is taken from the head of an HTTP/1 message. No other header is ever looked at."""

import re
from functools import lru_cache

from tracekit.formats.binary.interning import decode_name
from tracekit.formats.pcap.requests.rows import Request
from tracekit.model import span_ids

Headers = dict[bytes, bytes]

STATUS_LINE = re.compile(rb"HTTP/1\.\d +(\d{3})")
# HTTP/0.9 has no version, nor has a line that the snap length cut. Their target must look like one.
REQUEST_LINE = re.compile(
    rb"([A-Z][A-Z_-]{2,19}) (?:([^ \r\n]+) HTTP/1\.\d\r?\n"
    rb"|((?:/|https?://)[^ \r\n]*)(?:(?P<simple> ?\r?\n\s*)| [HTP/1.0]{0,8}\r?)?\Z)"
)
# A value counts only if its line is whole.
_HEADER = re.compile(
    rb"\n(content-length|transfer-encoding|host|traceparent|b3|uber-trace-id"
    rb"|x-b3-(?:traceid|spanid|parentspanid)):[ \t]*([^\r\n]*)(?=[\r\n])"
)
# Parameters after `;` can hold a session's id, just as a query can.
_PATH = re.compile(rb"[^?#;]*")
# What comes before an `@` is a name and a password, and so may be all of an unfinished authority.
_ABSOLUTE = re.compile(rb"[A-Za-z][A-Za-z0-9+.-]*://(?:[^?#]*@)?([^/?#]*)(.*)", re.DOTALL)
_HOST = re.compile(rb"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?")

_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-()")
_B3 = re.compile(rb"([0-9a-f]{16,32})-([0-9a-f]{16})(?:-[01d])?(?:-([0-9a-f]{16}))?\s*\Z")
_UBER = re.compile(rb"([0-9a-f]{1,32})(?::|%3a)([0-9a-f]{1,16})(?::|%3a)([0-9a-f]{0,16})")
_B3_PARTS = (b"x-b3-traceid", b"x-b3-spanid", b"x-b3-parentspanid")


def headers_of(head: bytes) -> Headers:
    """Return the few headers that matter, all in lower case."""
    return dict(_HEADER.findall(head.lower()))


def describe(request: Request, line: re.Match[bytes], headers: Headers) -> None:
    """Fill in a request's method, path, host and ids from a match of `REQUEST_LINE`."""
    method, whole_target, cut_target, _ = line.groups()
    request.method = method.decode()
    target, host = whole_target or cut_target, headers.get(b"host", b"")
    if not target.startswith(b"/"):
        host, target = _split_target(target, host, is_whole=bool(whole_target))
    if (path := _PATH.match(target)) and path[0]:
        request.target = decode_name(path[0])
    request.host = _host_name(host)
    request.trace_id, request.span_id, request.parent_id = _ids(headers)


def _split_target(target: bytes, host: bytes, is_whole: bool) -> tuple[bytes, bytes]:
    """Return the host and the path of a target that is a URL, a CONNECT's host and port, or `*`."""
    if url := _ABSOLUTE.match(target):
        return (url[1], url[2] or b"/") if is_whole else (b"", b"")
    return (host, target) if target == b"*" else (target, b"")


@lru_cache(maxsize=4096)
def _host_name(authority: bytes) -> str | None:
    host = authority.rpartition(b"@")[2].strip().lower()
    return host.decode() if _HOST.fullmatch(host) else None


def _ids(headers: Headers) -> tuple[str | None, str | None, str | None]:
    """Return the trace, the client's span and its parent, from the first header that has them."""
    for name, pattern in (b"traceparent", _TRACEPARENT), (b"b3", _B3), (b"uber-trace-id", _UBER):
        found = name in headers and pattern.match(headers[name])
        if found and (ids := _spelt(*found.groups(b""))):
            return ids
    if _B3_PARTS[0] in headers and (ids := _spelt(*(headers.get(n, b"") for n in _B3_PARTS))):
        return ids
    return None, None, None


def _spelt(*given: bytes) -> tuple[str, str, str | None] | None:
    trace, span, parent = given
    try:
        trace_id = span_ids.trace_id(trace.strip().decode())
        span_id = span_ids.span_id(span.strip().decode())
        parent_id = span_ids.span_id(parent.strip().decode()) if parent else None
    except ValueError:
        return None
    return (trace_id, span_id, parent_id) if trace_id and span_id else None

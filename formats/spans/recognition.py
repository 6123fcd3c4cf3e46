"""Telling span files from each other, and from all other JSON and protobuf, by their start."""

import re

from tracekit.formats.binary.text import decode_text

_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_KEY = re.compile(r'(?<!\\)"(\w+)"\s*:')
_LIST_KEY = re.compile(r'(?<!\\)"(\w+)"\s*:\s*\[')
_ZIPKIN_ID = re.compile(r'"id"\s*:\s*"[0-9a-fA-F]{1,16}"')
_OTLP_SCOPES = {"scopeSpans", "scope_spans", "instrumentationLibrarySpans", "resource"}

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# A list of resources. The collector's file exporter puts a 4-byte length before each list.
_PROTOBUF_START = re.compile(
    rb"([\x00-\x07]...)??\x0a[\x80-\xff]{0,4}[\x00-\x7f](?=[\x0a\x12\x1a])", re.DOTALL
)
# Perfetto traces and OTLP's logs start alike, so look for a span's two ids, in either order.
_PROTOBUF_IDS = re.compile(rb"\x0a\x10.{16}\x12\x08|\x12\x08.{8}\x0a\x10", re.DOTALL)
# A resource of about 4 kB or more hides the first span. Its first attribute then has to do.
_LONG_RESOURCE = re.compile(
    rb"\x0a[\x80-\xff][\x1c-\x7f]\x0a[\x80-\xff]?[\x00-\x7f]\x0a.[a-z][a-z_.]+\x12", re.DOTALL
)


def format_of(head: bytes) -> str | None:
    if has_compressed_messages(head):
        return "otlp"
    return "otlp" if is_protobuf(head) else _json_format(decode_text(head))


def has_compressed_messages(head: bytes) -> bool:
    """With `compression: zstd`, the collector's file exporter puts a frame after each length."""
    return head[:1] < b"\x08" and head[4:8] == _ZSTD_MAGIC


def is_protobuf(head: bytes) -> bool:
    start = _PROTOBUF_START.match(head)
    return bool(start and (_PROTOBUF_IDS.search(head) or _LONG_RESOURCE.match(head, start.end())))


def has_length_prefixes(head: bytes) -> bool:
    return not head.startswith(b"\x0a")


def _json_format(text: str) -> str | None:
    start = _JSON_START.match(text)
    keys = set(_KEY.findall(text)) if start else set()
    if not start or "traceEvents" in keys:
        return None
    lists = set(_LIST_KEY.findall(text))
    if lists & {"resourceSpans", "resource_spans"} or ("batches" in lists and keys & _OTLP_SCOPES):
        return "otlp"
    if ("spans" in lists and "operationName" in keys) or {"processes", "serviceName"} <= keys:
        return "jaeger"
    # Lines of a log often have a `traceId` and an `id` too.
    is_bare = start[1] and "traceId" in keys and keys & {"duration", "kind", "annotations"}
    return "zipkin" if (is_bare or "localEndpoint" in keys) and _ZIPKIN_ID.search(text) else None

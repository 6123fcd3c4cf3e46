"""HTTP/1: its detector and error rule, and the parts of a head that the kernels leave to Python.

HTTP/2 names requests, hosts and traces by the same functions.
"""

import re
from functools import lru_cache

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap.messages._conversation import Piece
from tracekit.formats.pcap.messages.conversation import CLIENT, SERVER, Opening
from tracekit.formats.pcap.messages.segments import Starts
from tracekit.model import span_ids

# Other methods are read too, but only on a connection that is already known to carry HTTP.
_STARTS = (
    b"HTTP,GET ,POST,PUT ,HEAD,DELETE,PATCH,OPTIONS,CONNECT,TRACE,QUERY,PURGE,PROPFIND,MKCOL,COPY,"
    b"MOVE,LOCK,UNLOCK,REPORT,SEARCH,NOTIFY,SUBSCRIBE,UNSUBSCRIBE"
).split(b",")
_LETTERS = 4
# A segment may be as short as one byte.
_PREFIXES = {start[: count + 1] for start in _STARTS for count in range(_LETTERS)}
FIRST_SERVER_ERROR = 500

# These are the arguments of `other_ids`.
OTHER_ID_HEADERS = (b"b3", b"uber-trace-id", b"x-b3-traceid", b"x-b3-spanid", b"x-b3-parentspanid")

_CUT_VERSION = re.compile(rb"(?: [HTP/1.0]{0,8}\r?)?")
# What comes before an `@` is a name and a password, and so may be all of an unfinished authority.
_ABSOLUTE = re.compile(rb"[A-Za-z][A-Za-z0-9+.-]*://(?:[^/?#]*@)?([^/?#]*)(.*)", re.DOTALL)
_HOST = re.compile(rb"(?:[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?")

_B3 = re.compile(rb"([0-9a-f]{16,32})-([0-9a-f]{16})(?:-[01d])?(?:-([0-9a-f]{16}))?\Z")
_UBER = re.compile(rb"([0-9a-f]{1,32})(?::|%3a)([0-9a-f]{1,16})(?::|%3a)([0-9a-f]{0,16})")

Ids = tuple[str | None, str | None, str | None]


def may_open(starts: Starts) -> Mask:
    found = starts.byte_in(0, (start[0] for start in _STARTS))
    for place in 1, 2:
        found &= starts.byte_in(place, (s[place] for s in _STARTS)) | (starts.length <= place)
    return found


def begins_message(piece: Piece) -> bool:
    letters = piece.data[:_LETTERS]
    return letters in _PREFIXES and len(letters) == min(piece.length, _LETTERS)


def sender(opening: Opening) -> int | None:
    if not begins_message(opening.piece):
        return None
    data = opening.piece.data
    # A lone `H` may start either `HEAD` or `HTTP`.
    return SERVER if data[:2] == b"HT" or (data == b"H" and not opening.is_client) else CLIENT


def is_error(code: int) -> bool:
    return code >= FIRST_SERVER_ERROR


def request_name(method: str, path: str | None) -> str:
    return f"{method} {path}" if path else method


def versionless(target: bytes, rest: bytes) -> bool | None:
    """Judge a request line without a version: True for HTTP/0.9, False if cut, else None."""
    if not target.startswith((b"/", b"http://", b"https://")):
        return None
    if rest.isspace() and rest.endswith(b"\n"):
        return True
    return False if _CUT_VERSION.fullmatch(rest) else None


def split_target(target: bytes, host: bytes, is_whole: bool) -> tuple[bytes, bytes]:
    """Return the host and the path of a target that is a URL, a CONNECT's host and port, or `*`."""
    if not (url := _ABSOLUTE.match(target)):
        return (host, target) if target == b"*" else (target, b"")
    # A password with an unescaped `/`, `?` or `#` would pass for a host and a path.
    if not is_whole or (b"@" in url[2] and host_name(url[1]) != host_name(host)):
        return host, b""
    return url[1], url[2] if url[2].startswith(b"/") else b"/"


@lru_cache(maxsize=4096)
def host_name(authority: bytes) -> str | None:
    host = authority.rpartition(b"@")[2].lower()
    return host.decode() if _HOST.fullmatch(host) else None


def other_ids(b3: bytes, uber: bytes, *b3_parts: bytes) -> Ids:
    """Return the trace, the client's span and its parent. A missing header is empty."""
    matches = _B3.match(b3.lower()), _UBER.match(uber.lower())
    for trace, span, parent in (*(found.groups(b"") for found in matches if found), b3_parts):
        try:
            trace_id, span_id = span_ids.trace_id(trace.decode()), span_ids.span_id(span.decode())
            if trace_id and span_id:
                return trace_id, span_id, span_ids.span_id(parent.decode())
        except ValueError:
            continue
    return None, None, None

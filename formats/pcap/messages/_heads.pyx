# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Take what a span needs from the head of an HTTP/1 message. No other header is ever copied."""

from libc.stdint cimport int64_t
from libc.string cimport memchr, memcmp, strlen

from tracekit.formats.pcap.messages import http1

cdef extern from "<strings.h>" nogil:
    int strncasecmp(const char *one, const char *other, size_t count)

cdef struct Text:
    const char *at
    Py_ssize_t size

cdef enum:
    # The places in `NAMES`. From `OTHER_IDS` on they are `http1.OTHER_ID_HEADERS`.
    LENGTH, CODING, HOST, TRACEPARENT, OTHER_IDS, MOST_NAMES = 16

cdef tuple NAMES = (
    b"content-length", b"transfer-encoding", b"host", b"traceparent", *http1.OTHER_ID_HEADERS
)
cdef bytes name
cdef Text names[MOST_NAMES]
cdef int name_count = len(NAMES)
for place, name in enumerate(NAMES):
    names[place] = Text(name, len(name))

CHUNKED, UNKNOWN_LENGTH, UNSTATED = -1, -2, -3
cdef bytes VERSION = b"HTTP/1."


def read_reply(bytes head not None):
    cdef Text headers[MOST_NAMES]
    cdef Text rest = Text(head, len(head))
    if not (take_version(&rest) and take(&rest, b" ")):
        return None
    cdef Text code = take_while(&rest, is_digit)
    if code.size != 3:
        return None
    find_headers(rest, headers)
    return number(code), body_length(headers)


def read_request(bytes head not None):
    cdef Text headers[MOST_NAMES]
    cdef Text rest = Text(head, len(head))
    cdef Text method = take_while(&rest, is_of_method)
    if not (3 <= method.size <= 20 and take(&rest, b" ")):
        return None
    cdef Text target = take_while(&rest, is_of_target), after = rest
    is_whole, is_simple = True, False
    if not (target.size and take(&rest, b" ") and take_version(&rest) and take_line_end(&rest)):
        if (form := http1.versionless(copied(target), copied(after))) is None:
            return None
        is_whole = is_simple = form
    find_headers(after, headers)
    host = copied(headers[HOST])
    if target.at[0] != b"/":
        host, path = http1.split_target(copied(target), host, is_whole)
        target = Text(path, len(path))
    target = take_while(&target, is_of_path)
    return (
        method.at[: method.size].decode("ascii"),
        target.at[: target.size].decode("utf-8", "backslashreplace") or None,
        http1.host_name(host),
        *trace_ids(headers),
    ), body_length(headers), is_simple


def read_ids(dict fields not None):
    cdef Text headers[MOST_NAMES]
    cdef bytes value
    cdef int place
    for place in range(TRACEPARENT, name_count):
        value = fields.get(NAMES[place], b"")
        headers[place] = Text(value, len(value))
    return trace_ids(headers)


cdef void find_headers(Text rest, Text *found) noexcept:
    """Find the value of each of `names` after the first line. It counts only on a whole line."""
    cdef const char *end = rest.at + rest.size
    cdef const char *line = <const char *>memchr(rest.at, b"\n", rest.size)
    cdef const char *line_end
    cdef Text value
    cdef int place
    for place in range(name_count):
        found[place] = Text(rest.at, 0)
    while line and (line_end := <const char *>memchr(line + 1, b"\n", end - line - 1)):
        line += 1
        for place in range(name_count):
            value = Text(line + names[place].size, line_end - line - names[place].size)
            if (
                value.size > 0
                and take(&value, b":")
                and not strncasecmp(line, names[place].at, names[place].size)
            ):
                take_while(&value, is_space)
                while value.size and is_space(value.at[value.size - 1]):
                    value.size -= 1
                found[place] = value
        line = line_end


cdef body_length(const Text *headers):
    cdef Text coding = headers[CODING], rest = headers[LENGTH]
    if coding.size:
        return CHUNKED if copied(coding).lower().endswith(b"chunked") else UNSTATED
    if not rest.size:
        return UNSTATED
    cdef Text digits = take_while(&rest, is_digit)
    is_sound = 0 < digits.size <= 18 and (not rest.size or take(&rest, b","))
    return number(digits) if is_sound else UNKNOWN_LENGTH


cdef tuple trace_ids(const Text *headers):
    """Return the trace, the client's span and its parent, from the first header that has them."""
    cdef Text rest = headers[TRACEPARENT], version, trace, span
    version = take_field(&rest)
    trace = take_field(&rest)
    span = take_field(&rest)
    if version.size == 2 and trace.size == 32 and span.size == 16 and not is_zero(span):
        if is_zero(Text(trace.at, span.size)):
            trace = Text(trace.at + span.size, span.size)
        if not is_zero(trace):
            return in_lower_case(trace), in_lower_case(span), None
    cdef int place
    for place in range(OTHER_IDS, name_count):
        if headers[place].size:
            return http1.other_ids(*[copied(headers[i]) for i in range(OTHER_IDS, name_count)])
    return None, None, None


cdef Text take_field(Text *rest) noexcept:
    cdef Text digits = take_while(rest, is_hex)
    return digits if take(rest, b"-") else Text(rest.at, 0)


cdef bint take_version(Text *rest) noexcept:
    return take(rest, VERSION) and take_while(rest, is_digit).size == 1


cdef bint take_line_end(Text *rest) noexcept:
    return take(rest, b"\r\n") or take(rest, b"\n")


cdef inline bint take(Text *rest, const char *prefix) noexcept:
    cdef Py_ssize_t size = strlen(prefix)
    if rest.size < size or memcmp(rest.at, prefix, size):
        return False
    rest[0] = Text(rest.at + size, rest.size - size)
    return True


cdef inline Text take_while(Text *rest, bint (*belongs)(char) noexcept) noexcept:
    cdef Text taken = Text(rest.at, 0)
    while taken.size < rest.size and belongs(rest.at[taken.size]):
        taken.size += 1
    rest[0] = Text(rest.at + taken.size, rest.size - taken.size)
    return taken


cdef int64_t number(Text digits) noexcept:
    cdef int64_t value = 0
    cdef Py_ssize_t index
    for index in range(digits.size):
        value = 10 * value + digits.at[index] - ord("0")
    return value


cdef bint is_zero(Text digits) noexcept:
    while take(&digits, b"0"):
        pass
    return not digits.size


cdef bytes copied(Text text):
    return text.at[: text.size]


cdef str in_lower_case(Text digits):
    return digits.at[: digits.size].decode("ascii").lower()


cdef bint is_digit(char letter) noexcept:
    return b"0" <= letter <= b"9"


cdef bint is_hex(char letter) noexcept:
    return letter in b"0123456789abcdefABCDEF"


cdef bint is_space(char letter) noexcept:
    return letter in b" \t\r"


cdef bint is_of_method(char letter) noexcept:
    return b"A" <= letter <= b"Z" or letter in b"-_"


cdef bint is_of_target(char letter) noexcept:
    return letter not in b" \r\n"


cdef bint is_of_path(char letter) noexcept:
    """Parameters after `;` can hold a session's id, just as a query can."""
    return letter not in b"?#;"

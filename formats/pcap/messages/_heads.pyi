# What a head can say of its body, other than its length.
CHUNKED: int
UNKNOWN_LENGTH: int
UNSTATED: int

def read_reply(head: bytes) -> tuple[int, int] | None:
    """Return the status and the body's length, or None if it is no reply. `head` may be cut."""

def read_request(head: bytes) -> tuple[tuple[str | None, ...], int, bool] | None:
    """Return a request's fields, its body's length, and whether it is HTTP/0.9; or None.

    The fields are the method, path, host and three ids. `head` may be cut.
    """

def read_ids(fields: dict[bytes, bytes]) -> tuple[str | None, str | None, str | None]:
    """Return the trace, the client's span and its parent, from headers with lower-case names."""

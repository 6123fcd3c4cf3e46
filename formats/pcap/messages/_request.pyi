from tracekit.columns.arrow import Int64s
from tracekit.formats.pcap.messages._tcp import Piece
from tracekit.formats.pcap.messages.rows import Route

class Request:
    """The attributes are the columns of `_requests`. `route` leads from client to server."""

    route: Route
    application: str
    name: str
    method: str | None
    target: str | None
    host: str | None
    status: str | None
    error: bool | None
    trace_id: str | None
    span_id: str | None
    parent_id: str | None
    identity: int
    # -1 while unknown.
    code: int
    multiplexed: bool
    expects_reply: bool
    # Where it starts in its stream, and how much of the other stream its sender had received.
    seq: int
    ack: int
    # A frame is 0 until it has come.
    frame: int
    reply_frame: int
    end_frame: int
    raw_ts: int
    raw_sent: int
    raw_end: int

    def __init__(self, route: Route, application: str, name: str, first: Piece, at: int = 0):
        """Begin at byte `at` of `first`."""

    def send(self, piece: Piece) -> None:
        """Make the request last until this piece, unless its reply has begun."""

    def begin_reply(self, piece: Piece) -> None:
        """Begin the reply at this piece, unless it has begun."""

    def end(self, piece: Piece) -> None:
        """Make the reply last until this piece."""

    def was_received_before(self, piece: Piece) -> bool:
        """Tell whether the server had any of the request when it sent this piece."""

def tabulate(
    requests: list[Request],
) -> tuple[dict[str, Int64s], dict[str, list[str | None]], list[Route]]:
    """Return the columns of numbers and of text, and the routes that the column `route` indexes."""

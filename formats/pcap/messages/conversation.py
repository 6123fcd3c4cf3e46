"""How a protocol over TCP is detected, and given its connection."""

from collections.abc import Callable
from typing import NamedTuple

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap.messages._conversation import Conversation, Parser, Piece
from tracekit.formats.pcap.messages.segments import Starts

CLIENT, SERVER = 0, 1


class Opening(NamedTuple):
    """A segment that may open a protocol. `is_client` goes by the SYN, or else by the ports."""

    piece: Piece
    is_client: bool
    ports: tuple[int, ...]


class Protocol(NamedTuple):
    """A protocol over TCP, and how to detect it.

    `may_open` rules out nearly all segments of a chunk at once. `sender` judges one of the rest:
    it returns the side that sent it, or None if it does not open this protocol.
    """

    may_open: Callable[[Starts], Mask]
    sender: Callable[[Opening], int | None]
    parser: Callable[[Conversation], Parser]
    # It can take over a connection that another protocol has handed over.
    can_follow: bool = False

from tracekit.formats.pcap.messages._conversation import Parser, Piece

class Http1(Parser):
    """HTTP/0.9 to 1.1. Bodies are passed over by their length, and never read.

    A message whose length is unknown, because its head or a chunk's size was not captured, lasts
    until the next segment that opens one, or until the client asks again.
    """

    def unwanted(self, side: int) -> int: ...
    def take(self, side: int, piece: Piece) -> None: ...
    def close(self, ended: bool) -> int: ...

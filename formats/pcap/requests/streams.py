"""Putting one direction of a TCP connection in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush

from tracekit.formats.pcap.requests.openings import Opening
from tracekit.formats.pcap.requests.problems import MAX_HELD_BYTES, MAX_HELD_PIECES

SEQUENCE_SPACE = 1 << 32
_HALF = SEQUENCE_SPACE // 2


def distance(later: int, earlier: int) -> int:
    """Subtract sequence numbers, which wrap."""
    return (later - earlier + _HALF) % SEQUENCE_SPACE - _HALF


@dataclass(slots=True)
class Piece:
    """`length` bytes of a stream, of which `data` is the known start. `ack` is -1 if unset."""

    seq: int
    length: int
    data: bytes
    first_time: int
    last_time: int
    # 0 for bytes that the capture missed.
    frame: int
    ack: int
    opens: int

    def identity(self, at: int = 0) -> int:
        """Name a request that starts at this byte. Both numbers survive NAT and segmentation."""
        return (self.seq + at) % SEQUENCE_SPACE << 31 | self.ack % _HALF


class Stream:
    """Gives each byte once and in order, with a piece without data for any that were missed.

    Bytes are known to be missed, and not just late, once the other side acknowledges them.
    """

    __slots__ = ("_acked", "_held", "_held_bytes", "_time", "next")

    def __init__(self) -> None:
        # The sequence number that is due. It does not wrap, and is -1 until it is known.
        self.next = -1
        self._acked = -1
        self._time = 0
        self._held: list[tuple[int, int, Piece]] = []
        self._held_bytes = 0

    def add(self, piece: Piece) -> tuple[Piece] | Iterator[Piece]:
        """Return the pieces that are ready now."""
        if self.next < 0:
            self.next = piece.seq
        ahead = distance(piece.seq, self.next)
        if not (ahead or self._held):
            self.next += piece.length
            self._time = piece.last_time
            return (piece,)
        if ahead <= 0 < ahead + piece.length:
            self._time = max(self._time, piece.last_time)
        heappush(self._held, (self.next + ahead, piece.frame, piece))
        self._held_bytes += len(piece.data)
        return self.release()

    def acknowledge(self, ack: int) -> bool:
        """Note what the other side has received, and tell whether `release` may have pieces."""
        if ack >= 0:
            self._acked = ack
            if self.next < 0:
                self.next = ack
        return bool(self._held)

    def release(self, everything: bool = False) -> Iterator[Piece]:
        """Yield the held pieces that nothing is missing before, or that need wait no longer."""
        while self._held:
            seq, _, piece = self._held[0]
            if seq > self.next:
                if not (everything or self._is_hopeless(seq)):
                    return
                yield Piece(self.next, seq - self.next, b"", self._time, self._time, 0, -1, 0)
                self.next = seq
            heappop(self._held)
            self._held_bytes -= len(piece.data)
            if (repeated := self.next - seq) < piece.length:
                if repeated:
                    piece.seq, piece.length = self.next, piece.length - repeated
                    piece.data, piece.opens = piece.data[repeated:], Opening.NONE
                # A piece that came early was of no use until the bytes before it came.
                self._time = piece.last_time = max(self._time, piece.last_time)
                self.next += piece.length
                yield piece

    def _is_hopeless(self, seq: int) -> bool:
        is_full = self._held_bytes > MAX_HELD_BYTES or len(self._held) > MAX_HELD_PIECES
        return is_full or (self._acked >= 0 and distance(self._acked, seq) >= 0)

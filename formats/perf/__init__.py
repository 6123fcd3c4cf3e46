"""The reader of perf.data, as Linux perf and simpleperf write it."""

from pathlib import Path

from tracekit.model.reading import Capture, Reader, Sink
from tracekit.model.rotation import Ends

# Each magic is one 64-bit number, so a big-endian machine writes it backwards.
LITTLE_ENDIAN_MAGICS = (b"PERFILE2", b"PERFFILE")
BIG_ENDIAN_MAGICS = (b"2ELIFREP", b"ELIFFREP")


def _recognises(head: bytes) -> bool:
    return head.startswith(LITTLE_ENDIAN_MAGICS + BIG_ENDIAN_MAGICS)


def _read(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.perf.reader import read

    read(capture, sink)


def _ends(path: Path) -> Ends | None:
    from tracekit.formats.perf.ends import read_ends

    return read_ends(path)


READERS: tuple[Reader, ...] = (Reader("perf", _recognises, _read, folder_entry="data", ends=_ends),)

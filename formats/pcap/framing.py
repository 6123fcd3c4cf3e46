"""Cutting a file into chunks of whole records, and reporting the bytes that belong to none."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.budget import chunk_bytes
from tracekit.columns.parallel import made_ahead
from tracekit.formats.binary import chunks
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.pcap import problems
from tracekit.formats.pcap._framing import Framer
from tracekit.model.reading import Sink


@dataclass(frozen=True)
class Chunk:
    """Whole records in `data`, which lies at `offset` in the file."""

    data: Array
    offset: int
    starts: Int64s
    ends: Int64s
    # The indices of the records that have damaged bytes just before them.
    after_damage: Int64s


def whole_records(file: ByteFile, start: int, framer: Framer, sink: Sink) -> Iterator[Chunk]:
    """Yield every record from `start` on."""
    good_until = start
    for offset, data, starts, ends in made_ahead(_windows(file, start, framer, sink)):
        expected = np.concatenate(([good_until - offset], ends[:-1]))
        gaps = np.flatnonzero(starts != expected)
        if len(gaps):
            first = offset + int(expected[gaps[0]])
            sink.report(problems.DAMAGED, int((starts - expected).sum()), offset=first)
        yield Chunk(data, offset, starts, ends, gaps)
        good_until = offset + int(ends[-1])
    if good_until < file.size:
        sink.report(problems.CUT_SHORT, offset=good_until, size=file.size - good_until)
    if size := framer.oversized_size:
        sink.report(problems.RECORD_TOO_LARGE, offset=start + framer.oversized_at, size=size)


def _windows(
    file: ByteFile, offset: int, framer: Framer, sink: Sink
) -> Iterator[tuple[int, Array, Int64s, Int64s]]:
    """Yield each piece of the file that holds records: its offset, its bytes and their bounds."""
    size = usual = chunk_bytes(chunks.CHUNK_BYTES, file.size)
    final = False
    sink.advance(offset)
    while not final:
        data = file.chunk(offset, size)
        final = len(data) < size
        starts, ends, done = framer.frame(data, final)
        if len(starts):
            yield offset, data, starts, ends
        sink.advance(len(data) if final else done)
        offset += done
        # Doubling keeps the bytes that are read twice in proportion, however large the records.
        size = usual if 2 * done >= size else 2 * size

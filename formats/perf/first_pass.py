"""The first pass: index the samples, and collect all that is needed to interpret them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tracekit.columns.arrow import Mask
from tracekit.columns.parallel import made_ahead
from tracekit.errors import InputError
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.layout import size_of
from tracekit.formats.binary.records import MalformedError
from tracekit.formats.linux.recording import MAX_TIME
from tracekit.formats.perf import constants, layouts, limits, problems
from tracekit.formats.perf.constants import Record
from tracekit.formats.perf.events import EventSet
from tracekit.formats.perf.framing import Chunk, Flaw, Segment, payload_sizes, read_chunks
from tracekit.formats.perf.losses import LossRecords
from tracekit.formats.perf.metadata import METADATA_RECORDS, Metadata
from tracekit.formats.perf.ordering import BlockIndex, Window, sort_times
from tracekit.formats.perf.samples import DeferredChains
from tracekit.formats.perf.tasks import TaskRecords
from tracekit.model.reading import Piece, Sink

_LAYOUTS = {
    Record.MMAP: layouts.MMAP,
    Record.MMAP2: layouts.MMAP2,
    Record.COMM: layouts.COMM,
    Record.FORK: layouts.FORK_OR_EXIT,
    Record.EXIT: layouts.FORK_OR_EXIT,
    Record.KSYMBOL: layouts.KSYMBOL,
    Record.CGROUP: layouts.CGROUP,
    Record.CALLCHAIN_DEFERRED: layouts.CALLCHAIN_DEFERRED,
    Record.LOST: layouts.LOST,
    Record.LOST_SAMPLES: layouts.LOST_SAMPLES,
    Record.THROTTLE: layouts.THROTTLE,
    Record.UNTHROTTLE: layouts.THROTTLE,
}
_LEAST_SIZES = np.zeros(constants.SIMPLEPERF_RECORDS.stop, np.uint16)
_LEAST_SIZES[list(_LAYOUTS)] = [size_of(layout) for layout in _LAYOUTS.values()]
_KNOWN = (*constants.KERNEL_RECORDS, *constants.TOOL_RECORDS, *constants.SIMPLEPERF_RECORDS)
# This much can unpack to 32 MB, which is held in memory before the expansion limit is checked.
_FEED_BYTES = 1024


class FirstPass:
    """What one scan of the records finds. Temporary files stay open for as long as `files` does."""

    def __init__(self, metadata: Metadata, sink: Sink, files: ExitStack) -> None:
        self.index = BlockIndex(metadata.big_endian)
        self.tasks = TaskRecords()
        self.losses = LossRecords()
        self.deferred_chains = DeferredChains()
        self.record_count = 0
        # How many records of each type there are, other than samples.
        self.type_counts: Counter[int] = Counter()
        self._metadata, self._sink, self._files = metadata, sink, files
        self._event_set: EventSet | None = None
        self._unpacker: _Unpacker | None = None
        self._latest_time = self._piece_start = 0
        # The unpacker whose zstd stream the next one carries on.
        self._earlier: _Unpacker | None = None

    @property
    def events(self) -> EventSet | None:
        """Return the events declared so far. In pipe mode they arrive as records."""
        declared = self._metadata.events
        if len(declared) != (len(self._event_set.events) if self._event_set else 0):
            self._event_set = EventSet(declared, self._metadata.big_endian)
        return self._event_set

    def add_piece(self, segment: Segment, piece: Piece) -> None:
        """Take the next file of `--switch-output`, which does not restart its zstd stream."""
        self._sink = piece.sink
        self._piece_start = self._latest_time and self._latest_time + 1
        if piece.gap:
            self.losses.missing_pieces.append(piece.gap)
            self._earlier = None
        self._add(segment)

    def add(self, segment: Segment) -> None:
        """Take a file of `--threads`, which has a zstd stream of its own."""
        self._earlier = None
        self._add(segment)

    def _add(self, segment: Segment) -> None:
        self._scan(segment)
        if self._unpacker:
            unpacker, self._unpacker = self._unpacker, None
            unpacked = unpacker.finish()
            if self._earlier and self._is_damaged(unpacked):
                # zstd copies from what came before, so after a missing piece it makes records up.
                self._sink.report(problems.STREAM_INTERRUPTED)
                self._earlier = None
            else:
                self._scan(unpacked, unpacked=True)
                self._earlier = unpacker

    def _is_damaged(self, segment: Segment) -> bool:
        found = read_chunks(segment, self._metadata.big_endian)
        return any(isinstance(each, Flaw) and each[0] is problems.DAMAGED for each in found)

    def _scan(self, segment: Segment, unpacked: bool = False) -> None:
        for found in made_ahead(read_chunks(segment, self._metadata.big_endian)):
            if isinstance(found, Flaw):
                problem, count, offset = found
                self._sink.report(problem, count, offset=offset, file=segment.name)
            else:
                self._add_chunk(segment, *found, unpacked)

    def _add_chunk(self, segment: Segment, position: int, chunk: Chunk, unpacked: bool) -> None:
        numbers = np.arange(self.record_count, self.record_count + len(chunk))
        self.record_count += len(chunk)
        others = chunk.take(~chunk.is_a(Record.SAMPLE))
        self._count(others)
        for kind, record, offset in _each(segment, position, others, *METADATA_RECORDS):
            with self._metadata.tolerating_damage():
                self._metadata.add_record(kind, record, offset)
        if not unpacked:
            self._unpack(segment, position, others)
        if events := self.events:
            records = Window(chunk, sort_times(events, chunk, numbers), numbers)
            self._index(segment, position, records, events)

    def _count(self, chunk: Chunk) -> None:
        kinds, counts = np.unique(chunk.types, return_counts=True)
        for kind, count in zip(kinds.tolist(), counts.tolist(), strict=True):
            self.type_counts[kind] += count
            if kind not in _KNOWN:
                self._sink.report(problems.UNKNOWN_RECORDS, count, type=kind)
        aux = payload_sizes(chunk.take(chunk.is_a(Record.AUXTRACE)))
        self._sink.report(problems.AUX_SKIPPED, min(sum(aux.tolist()), MAX_TIME))

    def _unpack(self, segment: Segment, position: int, chunk: Chunk) -> None:
        for packed in _each(segment, position, chunk, Record.COMPRESSED, Record.COMPRESSED2):
            if self._unpacker is None:
                self._unpacker = _Unpacker(segment, self._metadata, self._sink, self._files)
                self._unpacker.carry_on(self._earlier)
            self._unpacker.add(*packed)

    def _index(self, segment: Segment, position: int, records: Window, events: EventSet) -> None:
        chunk, times = records.chunk, records.times
        bad = (chunk.sizes < _LEAST_SIZES.take(chunk.types)) | (times >= MAX_TIME)
        bad |= times < -1
        if bad.any():
            offset = position + int(chunk.offsets[bad.argmax()])
            self._sink.report(problems.BAD_RECORDS, bad.sum(), offset=offset, file=segment.name)
        from_kernel = ~bad & (chunk.types < constants.KERNEL_RECORDS.stop)
        self.index.add(segment, position, records, from_kernel)
        others = self._with_times(records, from_kernel)
        if len(others.chunk):
            # Each piece lists threads and mappings anew, at time 0. They hold from its start.
            times = np.where(others.times > 0, others.times, self._piece_start)
            self.tasks.add(replace(others, times=times))
            self.losses.add(others, events)
            self.deferred_chains.add(others.chunk)

    def _with_times(self, records: Window, usable: Mask) -> Window:
        """Pick the records other than samples. One with no time follows the samples before it."""
        rows = np.flatnonzero(usable & ~records.chunk.is_a(Record.SAMPLE))
        others = records.take(rows)
        if (others.times < 0).any():
            so_far = np.maximum.accumulate(np.where(usable, records.times, -1))[rows]
            inherited = np.maximum(so_far, self._latest_time) + 1
            others.times[others.times < 0] = inherited[others.times < 0]
        self._latest_time = records.times.max(initial=self._latest_time, where=usable)
        return others


def _each(
    segment: Segment, position: int, chunk: Chunk, *kinds: int
) -> Iterator[tuple[int, bytes, int]]:
    """Yield the type, the bytes with any payload, and the offset of some rare records."""
    chosen = chunk.take(chunk.is_a(*kinds))
    if len(chosen):
        sizes = np.minimum(chosen.sizes + payload_sizes(chosen), limits.MAX_SECTION_BYTES)
        offsets = (position + chosen.offsets).tolist()
        for kind, offset, size in zip(chosen.types.tolist(), offsets, sizes.tolist(), strict=True):
            yield kind, segment.file.read(offset, size), offset


class _Unpacker:
    """Unpacks a segment's compressed records into a temporary file, which lasts as `files` does.

    Together they are one zstd stream that is never ended, and a record inside can straddle two.
    """

    def __init__(self, packed: Segment, metadata: Metadata, sink: Sink, files: ExitStack) -> None:
        self._packed, self._metadata, self._sink, self._files = packed, metadata, sink, files
        self._path = Path(files.enter_context(TemporaryDirectory(prefix="tracekit-"))) / "records"
        self._output = files.enter_context(self._path.open("wb"))
        import zstandard

        self._errors = MalformedError, zstandard.ZstdError
        # Not `stream_writer`: it holds back output until more input comes, and so loses the end.
        self._stream = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        self._broken = False

    def carry_on(self, earlier: "_Unpacker | None") -> None:
        if earlier and not earlier._broken:
            self._stream = earlier._stream

    def add(self, kind: int, record: bytes, offset: int) -> None:
        if self._broken:
            return
        layout = layouts.COMPRESSED if kind == Record.COMPRESSED else layouts.COMPRESSED2
        try:
            content = self._metadata.parse(layout, record, "a record").content
            for start in range(0, len(content), _FEED_BYTES):
                self._write(self._stream.decompress(content[start : start + _FEED_BYTES]))
        except self._errors:
            self._broken = True
            self._sink.report(problems.BAD_COMPRESSION, offset=offset, file=self._packed.name)

    def finish(self) -> Segment:
        self._output.flush()
        file = self._files.enter_context(ByteFile(self._path))
        return Segment(file, f"the zstd stream of {self._packed.name}", 0, file.size)

    def _write(self, unpacked: bytes) -> None:
        if self._output.tell() + len(unpacked) > limits.MAX_EXPANSION * self._packed.file.size:
            cause = f"its zstd records pass the expansion limit of {limits.MAX_EXPANSION} times"
            raise InputError(self._metadata.source, cause, "record without `-z`")
        self._output.write(unpacked)

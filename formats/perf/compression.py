"""The records that `perf record -z` compresses."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import zstandard

from tracekit.errors import InputError
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.records import MalformedError
from tracekit.formats.perf import layouts, limits, problems
from tracekit.formats.perf.constants import Record
from tracekit.formats.perf.framing import Segment
from tracekit.formats.perf.metadata import Metadata
from tracekit.model.reading import Sink

# This much can unpack to 32 MB, which is held in memory before the expansion limit is checked.
_FEED_BYTES = 1024


class Unpacker:
    """Unpacks a segment's compressed records into a temporary file, which lasts as `files` does.

    Together they are one zstd stream that is never ended, and a record inside can straddle two.
    """

    def __init__(self, packed: Segment, metadata: Metadata, sink: Sink, files: ExitStack) -> None:
        self._packed, self._metadata, self._sink, self._files = packed, metadata, sink, files
        self._path = Path(files.enter_context(TemporaryDirectory(prefix="tracekit-"))) / "records"
        self._output = files.enter_context(self._path.open("wb"))
        # Not `stream_writer`: it holds back output until more input comes, and so loses the end.
        self._stream = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        self._broken = False

    def carry_on(self, earlier: "Unpacker | None") -> None:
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
        except (MalformedError, zstandard.ZstdError):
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

"""Telling the files of one `perf record --switch-output` from those of other recordings."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np

from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.quiet import QuietSink
from tracekit.formats.perf.first_pass import FirstPass
from tracekit.formats.perf.metadata import Metadata, read_header
from tracekit.model.rotation import Seam


class RecordEnds:
    """The `Ends` of a perf.data. Its records are read only if its times are asked for.

    The kernel gives out each event id once in a boot, so files that share theirs are of one run,
    or of two boots that went alike.
    """

    def __init__(self, path: Path, metadata: Metadata) -> None:
        self._path = path
        self.settings = tuple(
            (event.type, event.config, event.sample_type, event.sample_period, event.ids.tobytes())
            for event in metadata.events
        )
        # A file that is cut short states neither.
        self._hostname = metadata.hostname
        self._started = metadata.clock_data and metadata.clock_data.wall_ns

    @property
    def times(self) -> tuple[int, int] | None:
        return self._timing[0]

    @property
    def longest_pause(self) -> int:
        return self._timing[1]

    def seam(self, later: "RecordEnds") -> Seam:
        pairs = (self._hostname, later._hostname), (self._started, later._started)
        if any(one and other and one != other for one, other in pairs):
            return Seam.APART
        return Seam.SAME_RUN

    @cached_property
    def _timing(self) -> tuple[tuple[int, int] | None, int]:
        with ExitStack() as files:
            sink = QuietSink()
            metadata, segment = read_header(files.enter_context(ByteFile(self._path)), "", sink)
            first_pass = FirstPass(metadata, sink, files)
            first_pass.add(segment)
            events, windows = first_pass.events, first_pass.index.windows()
            if not (events and events.timed and windows):
                return None, 0
            ends = [
                first_pass.index.load(events, *each).times for each in {windows[0], windows[-1]}
            ]
        ends = [times[times > 0] for times in ends if times.max(initial=0) > 0]
        if not ends:
            return None, 0
        first, last = min(int(times[0]) for times in ends), max(int(times[-1]) for times in ends)
        return (first, last), max(int(np.diff(times).max(initial=0)) for times in ends)


def read_ends(path: Path) -> RecordEnds | None:
    """A file in pipe mode has no events in its header, and perf does not rotate it."""
    with ByteFile(path) as file:
        metadata, _ = read_header(file, path.name, QuietSink())
    has_ids = any(len(event.ids) for event in metadata.events)
    return RecordEnds(path, metadata) if has_ids else None

"""Perfetto's protobuf trace format. The reader is imported only when a file needs it."""

import re

from tracekit.model.reading import Capture, Reader, Sink

# A trace is a list of packets, in field 1. Text that starts with an empty line has no such bytes.
_START = re.compile(rb"\x0a([\x80-\xff]{0,4}[\x00-\x7f])")
_NOT_TEXT = re.compile(rb"[\x00-\x08\x80-\xff]")
# The tags of a packet's time, user, sequence and flags, which OTLP and pprof have no field for.
_NUMBER_TAGS = {8 << 3, 3 << 3, 10 << 3, 13 << 3}
# The fields that are likely to outgrow a file's head: the configuration, and compressed packets.
_LONG_FIELD = re.compile(rb"\x8a\x02|\x92\x03|\xaa\x08")
# Our traces start with a clock snapshot at the moment of boot, which no recorder can take.
_OURS = re.compile(
    rb"\x0a.\x32.\x0a\x04\x08\x06\x10\x00(\x0a\x0c\x08\x01\x10.{9})?\x10\x06\x50\x01", re.DOTALL
)


def _recognises(head: bytes) -> bool:
    if not (start := _START.match(head)) or not _NOT_TEXT.search(head):
        return False
    import numpy as np

    from tracekit.formats.perfetto._fields import list_fields

    data, end = np.frombuffer(head, np.uint8), np.array([len(head)])
    (_, tags, starts, ends), _ = list_fields(data, np.array([0]), end)
    if not len(tags):
        _, (stop,) = list_fields(data, np.array([start.end()]), end)
        return bool(_LONG_FIELD.match(head, stop))
    (_, inner_tags, _, _), stops = list_fields(data, starts, ends)
    if stops[0] != ends[0] or (tags[:2] != 0x0A).any():
        return False
    return bool(_LONG_FIELD.match(head, start.end()) or _NUMBER_TAGS & set(inner_tags.tolist()))


def _read(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.perfetto.reader import read

    read(capture, sink)


READERS = (Reader("perfetto", _recognises, _read, is_ours=lambda head: bool(_OURS.match(head))),)

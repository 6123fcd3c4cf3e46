"""The reader of the text that `perf script` prints."""

import re

from tracekit.formats.binary.text import decode_text
from tracekit.model.reading import Capture, Reader, Sink

# A binary file has a NUL within so many characters.
_TEXT_START = 32
_TIME = r"\d\.(?:\d{6}|\d{9}):"
# ftrace's lines differ in joining the thread's name and id with a dash, and in naming no system.
_SIGNS = re.compile(
    rf"""
    \s(?:-?\d+/)?-?\d+\s+(?:\[\d+\]\s+)?(?:[A-Za-z]{{1,4}}\s+)?\d*{_TIME}  # a thread and a time
    | {_TIME}\s+(?:\d+\s+[a-z]\S*|\w+:\w\S*|(?:cycles|cpu-clock)\S*):\s  # a time and an event
    | \d\ [ \d]{{9}}\d\ +[a-z]\S*:\ +[0-9a-f]+\  # a period, an event and an address
    | ^\t[ 0-9a-f]{{15}}[0-9a-f]\ \S  # a frame of a call chain
    | ^\#\ ========\n\#\ captured\ on  # --header
    """,
    re.MULTILINE | re.VERBOSE,
)


def _recognises(head: bytes) -> bool:
    text = decode_text(head)
    # `perf report --stdio` has the same header.
    return (
        "\0" not in text[:_TEXT_START] and "\n# Samples: " not in text and bool(_SIGNS.search(text))
    )


def _read(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.perf_script.reader import read

    read(capture, sink)


READERS: tuple[Reader, ...] = (Reader("perf-script", _recognises, _read, printed_from="perf"),)

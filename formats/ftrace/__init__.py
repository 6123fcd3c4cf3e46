"""The readers of ftrace: trace-cmd's trace.dat, and the text of tracefs and `trace-cmd report`."""

import re

from tracekit.formats.binary.text import decode_text
from tracekit.model.reading import Capture, Reader, Sink

_DAT_MAGIC = b"\x17\x08\x44tracing"
# tracefs's heading, or the start of an event's line: `TASK-PID (TGID) [CPU] FLAGS TIME: `.
_TEXT_LINE = re.compile(
    r"^ *# tracer: \w+ *$"
    r"|^.{0,64}\S-\d+ +(\([ \d-]+\) +)?(\[\d+\] +(\S{4,6} +)?|\d+\S{4,6} +)[\d.]+: ",
    re.MULTILINE,
)


def _is_text(head: bytes) -> bool:
    """A JSON trace can embed such lines, but not as lines of its own."""
    text = decode_text(head)
    return (
        "\0" not in text
        and not re.match(r'\s*[\[{]\s*[{"]', text)
        and bool(_TEXT_LINE.search(text))
    )


def _read_dat(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.ftrace.dat_reader import read

    read(capture, sink)


def _read_text(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.ftrace.text_reader import read

    read(capture, sink)


READERS: tuple[Reader, ...] = (
    Reader("ftrace", lambda head: head.startswith(_DAT_MAGIC), _read_dat),
    Reader("ftrace-text", _is_text, _read_text, printed_from="ftrace"),
)

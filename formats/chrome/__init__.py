"""Chrome's JSON trace format. The reader is imported only when a file needs it."""

import re

from tracekit.formats.binary.text import decode_text
from tracekit.model.reading import Capture, Reader, Sink

# An object may have long members before `traceEvents`. These are what producers put there.
_OBJECT = re.compile(
    r'\s*\{.*?"(traceEvents|displayTimeUnit|systemTraceEvents|deviceProperties'
    r'|source"\s*:\s*"DevTools)"',
    re.DOTALL,
)
_EVENTS = re.compile(r'(?=.*"(ts|pid)"\s*:)\s*\[?\s*\{.*?"ph"\s*:\s*"."', re.DOTALL)
# Our traces say so first. Those of the first release are known by their first event.
_OURS = re.compile(
    rb'\{"otherData":\{"generator":"tracekit"|\{"traceEvents":\[\n\{"cat":"\w+","name":"[^\n]*",'
    rb'"ph":"(X","dur":\d+\.\d{3}|i"),"pid":\d+,"tid":\d+,"ts":\d+\.\d{3}[,}]'
)


def _recognises(head: bytes) -> bool:
    text = decode_text(head)
    return bool(_OBJECT.match(text)) or starts_with_events(text)


def starts_with_events(text: str) -> bool:
    """Tell an array of events, or one on each line, from an object that holds them."""
    return bool(_EVENTS.match(text)) and not _OBJECT.match(text)


def _read(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.chrome.reader import read

    read(capture, sink)


READERS = (Reader("chrome", _recognises, _read, is_ours=lambda head: bool(_OURS.match(head))),)

"""Walking a Chrome trace: its events, and what it says about its clock."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tracekit.columns.intervals import FOREVER
from tracekit.formats.binary.json_items import MAX_ITEM_BYTES, JsonText
from tracekit.formats.binary.json_objects import Objects
from tracekit.formats.binary.text import decode_text
from tracekit.formats.chrome import starts_with_events
from tracekit.formats.chrome.decoder import Decoder
from tracekit.formats.track_events import problems
from tracekit.formats.track_events.collector import Collector
from tracekit.model.clocks import WALL_CLOCK, StatedClock
from tracekit.model.reading import HEAD_BYTES, Capture, Sink
from tracekit.text import EARLIEST_UNIX_NS

# An object that follows another or starts a line. After damage, that is likely to be an event.
_NEXT_EVENT = re.compile(r"(?<=\})\s*,?\s*\{|(?<=[\r\n])\{")
# Each damaged place costs a pass over the text at hand, so a hopeless file is given up.
_MOST_DAMAGE = 1000
_SYSTEM_MEMBERS = ("systemTraceEvents", "powerTraceAsString")


def read(capture: Capture, sink: Sink) -> None:
    collector = Collector(capture.source, sink)
    decoder, done = Decoder(collector), 0
    with capture.path.open("rb") as file:
        is_object = not starts_with_events(decode_text(file.read(HEAD_BYTES)))
        file.seek(0)
        document = _Document(JsonText(file), collector)
        for events in document.events(is_object):
            decoder.add(events)
            sink.advance(file.tell() - done)
            done = file.tell()
    if _member(document.members, "viztracer_metadata", "overflow") is True:
        collector.flaws.report(problems.EVENTS_DROPPED)
    collector.finish(_stated_clock(document.members, decoder.latest_ts))


class _Document:
    """An array of events, which may lack its end; an object with `traceEvents`; or bare events."""

    def __init__(self, text: JsonText, collector: Collector) -> None:
        self._text, self._collector = text, collector
        self._damage = 0
        # The members beside `traceEvents`.
        self.members: dict[str, Any] = {}

    def events(self, is_object: bool) -> Iterator[Objects]:
        with suppress(EOFError):
            if is_object:
                with self._recovering():
                    yield from self._object()
            while self._text.peek():
                yield from self._array()

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """Report damage, and move on to the next event. Raise `EOFError` if there is none."""
        text, flaws = self._text, self._collector.flaws
        try:
            yield
        except (ValueError, RecursionError) as error:
            place, reason = text.damage(error)
            too_large = f"a value is above the limit of {MAX_ITEM_BYTES >> 20} MiB"
            flaws.report(problems.DAMAGED, place=place, reason=reason or too_large)
            self._damage += 1
            if self._damage == _MOST_DAMAGE:
                flaws.report(problems.GIVEN_UP, place=place, most=_MOST_DAMAGE)
                raise EOFError from error
            text.skip_to(_NEXT_EVENT)
            if not text.peek():
                raise EOFError from error

    def _object(self) -> Iterator[Objects]:
        text = self._text
        for _ in text.entries("{", "}"):
            key = str(text.value())
            text.expect(":")
            if key == "traceEvents" and text.peek() == "[":
                yield from self._array()
            elif key in _SYSTEM_MEMBERS:
                self._collector.system_data[key] += bool(text.value())
            else:
                self.members[key] = text.value()
        if isinstance(samples := self.members.get("samples"), list):
            self._collector.not_read["samples"] += len(samples)

    def _array(self) -> Iterator[Objects]:
        text = self._text
        if text.peek() == "[":
            text.expect("[")
        while (first := text.peek()) not in ("]", ""):
            if first == ",":
                text.expect(",")
            else:
                with self._recovering():
                    yield text.objects()
        if first:
            text.expect("]")


def _stated_clock(members: dict[str, Any], latest_ts: int) -> StatedClock:
    """The format has no word for its clock, so each producer has its own."""
    bases = (
        (_member(members, "viztracer_metadata", "baseTimeNanoseconds"), 1),
        # PyTorch, clang, and we.
        (members.get("baseTimeNanoseconds"), 1),
        (members.get("beginningOfTime"), 1000),
        (_member(members, "otherData", "origin_ns"), 1),
    )
    if latest_ts > EARLIEST_UNIX_NS:
        return WALL_CLOCK
    for base, unit_ns in bases:
        base_ns = int(str(base)) * unit_ns if re.fullmatch(r"[0-9]{1,19}", str(base)) else 0
        if EARLIEST_UNIX_NS < base_ns < FOREVER:
            return StatedClock("monotonic", wall_minus_raw_ns=base_ns, wall_error_ns=unit_ns)
    is_monotonic = _member(members, "metadata", "clock-domain") == "LINUX_CLOCK_MONOTONIC"
    return StatedClock("monotonic" if is_monotonic else "unknown")


def _member(members: dict[str, Any], outer: str, inner: str) -> Any:
    holder = members.get(outer)
    return holder.get(inner) if isinstance(holder, dict) else None

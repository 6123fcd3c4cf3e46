"""Streaming the items of JSON documents, so that memory follows an item and not the file."""

import codecs
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, NamedTuple

from tracekit.formats.binary.json_objects import Objects

# One item is held whole, and takes about ten times this as Python objects.
MAX_ITEM_BYTES = 64 << 20

_READ_BYTES = 1 << 20
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_LINE_WITH_DOCUMENT = re.compile(r"(?<=[\r\n])[\[{]")
# The decoder blames the start of a token that the end of the text cuts, such as `\ud83d\ude`.
_LONGEST_CUT_TOKEN = 16
_DECODER = json.JSONDecoder(parse_constant=str, strict=False)


class Damage(NamedTuple):
    """Where the text stops being readable. With no `reason`, an item is above the limit."""

    place: str
    reason: str | None


class _TooLargeError(ValueError):
    pass


def json_items(file: BinaryIO, lists: Collection[str]) -> Iterator[Any]:
    """Yield the items of any number of documents, and a `Damage` wherever one breaks off.

    The items of an array are its elements. Those of an object are the elements of its members
    named in `lists`, or if it has none, the object itself. After damage, reading goes on at a
    line that starts a document.
    """
    text = JsonText(file)
    while text.peek():
        text.begin_document()
        try:
            yield from _elements(text) if text.peek() == "[" else _listed(text, lists)
            continue
        except (ValueError, RecursionError) as error:
            yield text.damage(error)
        text.skip_to_document()


def _elements(text: "JsonText") -> Iterator[Any]:
    for _ in text.entries("[", "]"):
        yield text.value()


def _listed(text: "JsonText", lists: Collection[str]) -> Iterator[Any]:
    others, has_list = {}, False
    for _ in text.entries("{", "}"):
        key = str(text.value())
        text.expect(":")
        if key in lists and text.peek() == "[":
            has_list = True
            yield from _elements(text)
        else:
            others[key] = text.value()
    if not has_list:
        yield others


class JsonText:
    """A position in a file's text, of which only the part still needed is held."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(file.read(4)))("replace")
        file.seek(0)
        self._text = ""
        self._at = self._document_at = self._dropped_lines = 0

    def place(self) -> str:
        lines = self._dropped_lines + self._text.count("\n", 0, self._at)
        return f"line {lines + 1}"

    def damage(self, error: Exception) -> Damage:
        """Describe what reading at this position raised."""
        reason = getattr(error, "msg", "a value is too long or too deep").lower()
        is_too_large = isinstance(error, _TooLargeError)
        return Damage(self.place(), None if is_too_large else reason.removesuffix(" at"))

    def begin_document(self) -> None:
        self._document_at = self._at

    def peek(self) -> str:
        """Skip white space and return the next character, or nothing at the end of the file."""
        return self._text[self._at] if self._seek(_NOT_SPACE) else ""

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise json.JSONDecodeError(f"expecting '{character}'", "", 0)
        self._at += 1

    def entries(self, opening: str, closing: str) -> Iterator[None]:
        """Step through an array or object, pausing for the caller to read each entry."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._text) - _LONGEST_CUT_TOKEN
                if not ((at_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise
            else:
                # A number may go on in the text that is still unread.
                if end < len(self._text) or not self._read_more():
                    self._at = min(end, len(self._text))
                    return value

    def objects(self) -> Objects:
        """Read the next objects of an array as columns: all that are at hand, and at least one."""
        while True:
            data = self._text[self._at :].encode()
            found = Objects(data)
            if len(found):
                self._at += len(data[: found.size].decode())
                return found
            if found.sound_size < len(data) - _LONGEST_CUT_TOKEN:
                raise json.JSONDecodeError("an event is malformed", "", 0)
            if not self._read_more():
                raise json.JSONDecodeError("the file ends inside an event", "", 0)

    def skip_to(self, pattern: re.Pattern[str]) -> None:
        """Move on by at least one character, to where `pattern` matches or the file ends."""
        self._at = min(self._at + 1, len(self._text))
        self._seek(pattern)

    def skip_to_document(self) -> None:
        self._at = max(self._at, self._document_at + 1)
        self._seek(_LINE_WITH_DOCUMENT)

    def _seek(self, pattern: re.Pattern[str]) -> bool:
        while not (found := pattern.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return False
        self._at = found.start()
        return True

    def _read_more(self) -> bool:
        """Double the unread text, so that retrying a long value costs linear time."""
        unread = len(self._text) - self._at
        if unread >= MAX_ITEM_BYTES:
            raise _TooLargeError
        data = self._file.read(min(max(_READ_BYTES, unread), MAX_ITEM_BYTES - unread))
        # One character stays, to tell whether the next one starts a line.
        dropped = max(self._at - 1, 0)
        self._dropped_lines += self._text.count("\n", 0, dropped)
        self._text = self._text[dropped:] + self._decoder.decode(data)
        self._at -= dropped
        self._document_at -= dropped
        return bool(data)

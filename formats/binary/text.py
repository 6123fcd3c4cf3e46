"""Text files as any system saves them."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# As ECMA-48 has them: control sequences such as colours, commands such as a window's title, and
# other escapes. Some terminals end a colour with the shift-in character too.
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*\a?|[ -/]*[0-~])\x0f?")


def encoding_of(head: bytes) -> str:
    """Name the codec of a text that starts with `head`; the codec drops any byte-order mark."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark shows itself by the zero half of each ASCII character.
    even, odd = head[0:8:2], head[1:8:2]
    if odd and all(even) and not any(odd):
        return "utf-16-le"
    if odd and all(odd) and not any(even):
        return "utf-16-be"
    return "utf-8-sig"


def decode_text(data: bytes) -> str:
    """Decode UTF-8 or UTF-16, with or without a mark, to lines that end in `\\n` alone.

    The escapes in text that was saved from a terminal are dropped.
    """
    text = _ESCAPES.sub("", data.decode(encoding_of(data[:8]), "backslashreplace"))
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text

"""Text files as any system saves them."""

import io
import json
import re

# As ECMA-48 has them: control sequences such as colours, commands such as a window's title, and
# other escapes. Some terminals end a colour with the shift-in character too.
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*\a?|[ -/]*[0-~])\x0f?")


def decode_text(data: bytes) -> str:
    """Decode UTF-8, 16 or 32, with or without a mark, to lines that end in `\\n` alone.

    The escapes in text that was saved from a terminal are dropped.
    """
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "backslashreplace").read()
    return _ESCAPES.sub("", text)

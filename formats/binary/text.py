"""Text files as any system saves them."""

import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from tracekit.errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

# The longest lines that tools print hold a C++ name, of some tens of kB.
MAX_LINE_CHARACTERS = 1 << 20
_BATCH_CHARACTERS = 4 << 20

# As ECMA-48 has them: control sequences such as colours, commands such as a window's title, and
# other escapes. Some terminals end a colour with the shift-in character too.
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*\a?|[ -/]*[0-~])\x0f?")


def decode_text(data: bytes) -> str:
    """Decode UTF-8, 16 or 32, with or without a mark, to lines that end in `\\n` alone.

    The escapes in text that was saved from a terminal are dropped.
    """
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "backslashreplace").read()
    return _ESCAPES.sub("", text)


def line_batches(path: Path, source: str, advance: Callable[[int], None]) -> Iterator["pa.Array"]:
    """Decode a file as `decode_text` does, and yield its lines a few MB at a time.

    The last line is what follows the last newline. `advance` is told of the bytes that were read.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    with path.open("rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.read(4)), "backslashreplace")
        done, is_last = file.seek(0), False
        while not is_last:
            whole = text.read(_BATCH_CHARACTERS) + (rest := text.readline(MAX_LINE_CHARACTERS))
            is_last = not rest.endswith("\n")
            if is_last and len(rest) == MAX_LINE_CHARACTERS:
                cause = f"a line passes the limit of {MAX_LINE_CHARACTERS} characters"
                raise InputError(source, cause, "the file is probably damaged", done)
            whole = _ESCAPES.sub("", whole) if "\x1b" in whole else whole
            lines = pc.split_pattern(pa.array([whole], pa.string()), "\n").values
            advance(file.tell() - done)
            done = file.tell()
            yield lines if is_last else lines[:-1]

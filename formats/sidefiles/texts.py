"""The text of a capture's side files."""

from collections.abc import Iterator

from tracekit.formats.binary.text import decode_text
from tracekit.model.reading import Capture, SideKind

# Far more than the listing of the largest host.
MAX_BYTES = 16 << 20


def texts_of(capture: Capture, kind: SideKind) -> Iterator[str]:
    """Read the side files of one kind, nearest first."""
    for side_file in capture.side_files_of(kind):
        with side_file.unpacked().open("rb") as file:
            yield decode_text(file.read(MAX_BYTES))

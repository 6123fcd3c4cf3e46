"""What lies in an archive, judged by the first bytes of each file."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tracekit.batch.index import JOURNAL_NAME
from tracekit.errors import InputError
from tracekit.inputs.files import InputFile, display_name, unreadable, why_unread
from tracekit.inputs.rotation import find_streams
from tracekit.inputs.walking import Finder, Found, Kind
from tracekit.inputs.workspace import Workspace
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.suffixes import stem
from tracekit.pipeline.registry import readers

_USUAL_NAME = re.compile(
    r".*\.(pcap|pcapng|cap|xentrace)\d*|perf.*\.data(\.old|\.\d+)?|xentrace[^.]*(\.bin|\.raw)?",
    re.IGNORECASE,
)
# A look at a compressed file unpacks all of it, which a mere notice should not do for many.
_GROUPS_TRIED, _FILES_TRIED = 8, 4
_BINARY = re.compile(rb"[\x00-\x08]")


@dataclass
class Entry:
    """A file, or a capture that is a folder. `reason` says what is wrong with it."""

    name: PurePosixPath
    path: Path
    kind: Kind
    reason: str = ""
    is_text: bool = True
    # The size and modification time of each of its files.
    stamps: list[tuple[int, int]] = field(default_factory=list)


def discover(archive: Path, output: Path) -> list[Entry]:
    """List the archive in order of name, without looking into stores or the outputs of batches."""

    def why_skipped(folder: Path) -> str | None:
        is_output = folder.resolve() == output or (folder / JOURNAL_NAME).exists()
        return "it is the output of a batch" if is_output else None

    try:
        os.scandir(archive).close()
    except OSError as error:
        raise unreadable(display_name(archive), error) from error
    with closing(Workspace(DiagnosticLog())) as workspace:
        entries = [
            _entry(each) for each in Finder(readers(), workspace, why_skipped).under(archive)
        ]
    _mark_damaged(entries)
    return sorted(entries, key=lambda entry: entry.name.parts)


def rotated_captures(files: Sequence[Path]) -> list[list[Path]]:
    """Return the files of each rotated capture among those of one folder, first piece first."""
    paths = {PurePosixPath(display_name(path.name)): path for path in files}
    with closing(Workspace(DiagnosticLog())) as workspace:
        finder, captures = Finder(readers(), workspace), []
        for name, path in paths.items():
            with suppress(InputError):
                found = finder.file(InputFile(path, str(name), workspace), name)
                captures += [(name, found.capture)] if found.capture else []
        runs = find_streams(captures)
    return [[paths[name] for piece in run for name in (piece.path, *piece.copies)] for run in runs]


def some_pieces(files: Iterable[Path]) -> list[Path]:
    """Return a few pieces of one rotated capture, if a quick look among like names finds any."""
    alike = defaultdict(list)
    for path in sorted(files):
        alike[path.parent, re.sub(r"\d", "", stem(path.name))].append(path)
    for group in sorted(alike.values(), key=len, reverse=True)[:_GROUPS_TRIED]:
        if group[1:] and (runs := rotated_captures(group[:_FILES_TRIED])):
            return runs[0]
    return []


def _entry(found: Found) -> Entry:
    reason = why_unread(found.error) if found.error else found.reason
    is_text = all(file.head and not _BINARY.search(file.head) for file in found.files)
    entry = Entry(found.relative, found.path, found.kind, reason, is_text)
    with suppress(OSError):
        statuses = map(os.stat, [file.path for file in found.files] or [found.path])
        entry.stamps = [(status.st_size, status.st_mtime_ns) for status in statuses]
    return entry


def _mark_damaged(entries: list[Entry]) -> None:
    """Mark the captures whose start is lost. Only a usual name, or their peers', tells them."""

    def plain_name(entry: Entry) -> PurePosixPath:
        return PurePosixPath(stem(entry.name.name))

    others = [entry for entry in entries if entry.kind is Kind.OTHER and not entry.path.is_dir()]
    if not others:
        return
    suffixes = {plain_name(entry).suffix for entry in entries if entry.kind is Kind.CAPTURE} - {""}
    for entry in others:
        name = plain_name(entry)
        # macOS leaves `._x.pcap` beside `x.pcap`, and rsync writes to a hidden name.
        if not name.name.startswith(".") and (
            _USUAL_NAME.fullmatch(name.name) or (name.suffix in suffixes and not entry.is_text)
        ):
            entry.kind = Kind.UNREADABLE
            entry.reason += "; copy or record it again"

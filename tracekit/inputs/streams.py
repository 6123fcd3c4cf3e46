"""The units that are read: a capture, or all the pieces of a rotated one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from tracekit.inputs.naming import NamedCapture
from tracekit.inputs.rotation import Run, find_streams
from tracekit.inputs.series import SeriesName
from tracekit.model.diagnostics import DiagnosticLog, Problem
from tracekit.model.options import Options

COPIED_PIECE = Problem(
    "copied_piece", "warning", "not read, as it is a copy of the piece {other}; remove it"
)
PACKED_COPY = Problem(
    "packed_copy",
    "warning",
    "it starts as {other} does. If it is a compressed copy, its rows count twice: "
    "remove it, or leave it out with --skip",
)


@dataclass(frozen=True)
class Stream:
    """Files read as one, under the first one's name. `series` is the pieces' common name."""

    members: Sequence[NamedCapture]
    series: str | None = None

    @property
    def source(self) -> str:
        return self.members[0].source


def join_pieces(
    captures: Sequence[NamedCapture], options: Options, log: DiagnosticLog
) -> list[Stream]:
    """Put each capture in a stream. Pieces that flags give different machines or offsets part."""
    homes: dict[str, dict[PurePosixPath, NamedCapture]] = defaultdict(dict)
    for named in captures:
        named.found.file.name = named.source
        homes[named.home][PurePosixPath(named.source)] = named
    streams = {named.source: Stream([named]) for named in captures}
    for files in homes.values():
        for run in _runs(files, options.offset):
            stream = _stream(run, files)
            for piece in run:
                for copy in piece.copies:
                    log.report(COPIED_PIECE, source=str(copy), other=piece.path)
                    del streams[str(copy)]
                if piece is not run[0]:
                    del streams[str(piece.path)]
            streams[stream.source] = stream
    _report_packed_copies([each for stream in streams.values() for each in stream.members], log)
    return list(streams.values())


def for_streams(options: Options, streams: Sequence[Stream]) -> Options:
    """Make `--offset` and `--reference` that name a piece name its stream."""
    names = {member.source: each.source for each in streams for member in each.members}
    offset = {names.get(source, source): ns for source, ns in options.offset.items()}
    reference = options.reference and names.get(options.reference, options.reference)
    return replace(options, offset=offset, reference=reference)


def _runs(files: Mapping[PurePosixPath, NamedCapture], offsets: Mapping[str, int]) -> Iterator[Run]:
    for run in find_streams((path, named.found) for path, named in files.items()):
        parts: dict[object, dict[PurePosixPath, NamedCapture]] = defaultdict(dict)
        for piece in run:
            named = files[piece.path]
            parts[named.given_machine, offsets.get(named.source)][piece.path] = named
        machines = {files[piece.path].given_machine for piece in run} - {None}
        shifts = {offsets.get(str(piece.path)) for piece in run} - {None}
        if len(machines) <= 1 and len(shifts) <= 1:
            yield run
        else:
            for part in parts.values():
                yield from _runs(part, offsets)


def _stream(run: Run, files: Mapping[PurePosixPath, NamedCapture]) -> Stream:
    pieces = [files[piece.path] for piece in run]
    given = next(filter(None, (named.given_machine for named in pieces)), None)
    members = [
        replace(named, given_machine=given, times=piece.ends.times, gap=piece.gap)
        for named, piece in zip(pieces, run, strict=True)
    ]
    series, *others = {piece.name.series for piece in run}
    is_named = not others and series != run[0].path.parent and not series.name.startswith(".")
    return Stream(members, series.name if is_named else None)


def _report_packed_copies(captures: Sequence[NamedCapture], log: DiagnosticLog) -> None:
    """Notice what `gunzip -k` and `zstd` leave: a file beside its compressed self."""
    files = {PurePosixPath(named.source): named.found.file for named in captures}
    for path, file in files.items():
        other = SeriesName.of(path).plain
        plain = files.get(other)
        if file.is_compressed and plain and not plain.is_compressed and plain.head == file.head:
            log.report(PACKED_COPY, source=str(path), other=other)

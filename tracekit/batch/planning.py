"""Turning an archive into jobs: what each reads, with which options, and where it writes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from tracekit.batch.discovery import Entry, discover, rotated_captures
from tracekit.batch.index import INDEX_NAME, JOURNAL_NAME, Record, Status
from tracekit.batch.source_options import SourceOptions, require_matches
from tracekit.errors import InputError, UsageError
from tracekit.inputs.files import display_name
from tracekit.inputs.walking import Kind
from tracekit.model.catalog import TABLES
from tracekit.pipeline.options import check_options
from tracekit.pipeline.registry import converters, plugins
from tracekit.store.disk.manifest import STORE_FORMAT, STORE_SUFFIX
from tracekit.version import VERSION

LEFT_OUT = "--only or --skip leaves it out"

_STARTS_A_JOB = (Kind.CAPTURE, Kind.UNREADABLE)


@dataclass(frozen=True)
class Request:
    """What the user asked for. `options` are the keywords of `tracekit.load`."""

    archive: Path
    output: Path
    formats: Sequence[str] = (STORE_FORMAT,)
    depth: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    all_events: bool = False
    strict: bool = False
    join_pieces: bool = False


@dataclass(frozen=True)
class Job:
    """All that a worker needs. Its own paths are absolute, as it may run on another machine."""

    # Its row in the index, while it is pending.
    record: Record
    inputs: Sequence[Path]
    # The path of each format.
    outputs: Mapping[str, Path]
    options: Mapping[str, Any]
    request: Request
    # What is wrong with those of its files that no reader will take.
    damage: Sequence[str]


@dataclass(frozen=True)
class Plan:
    jobs: list[Job]
    ignored: list[Record]


@dataclass(frozen=True)
class _Group:
    """The entries that make one trace, and what to pass to `load` for them."""

    name: PurePosixPath
    inputs: list[Path]
    entries: list[Entry]
    # What the trace will call its captures. None for a tar or zip, which is not opened yet.
    sources: list[str] | None


def plan(request: Request) -> Plan:
    """List the jobs, and the files that are in none. Nothing is written."""
    archive, output = request.archive.resolve(), request.output.resolve()
    suffixes = _suffixes(request.formats)
    checked = check_options(request.options)
    options = dict(request.options) | (
        {"symfs": checked["symfs"].resolve()} if "symfs" in checked else {}
    )
    if archive.is_file():
        raise UsageError(f"{request.archive} is no folder; `tracekit convert` takes a single file")
    if output.is_file():
        raise UsageError(f"{request.output} is a file; give -o a folder")
    if archive == output:
        raise UsageError("a batch never writes among its inputs; give -o a folder of its own")
    entries = discover(request.archive.absolute(), output)
    groups = list(_groups(entries, archive, request.depth, request.join_pieces))
    if not groups:
        raise InputError(display_name(request.archive), "it holds no capture", "check the path")
    _refuse_typos([*checked.get("only", ()), *checked.get("skip", ())], groups)
    narrowing = SourceOptions(options, [group.sources or () for group in groups])
    names = _OutputNames(groups, suffixes)
    settings = (VERSION, list(plugins()), request.all_events, sorted(suffixes))
    jobs, ignored = [], list(_ignored(entries, groups, output))
    for group in groups:
        own = narrowing.for_sources(group.sources)
        if own is None:
            ignored.append(_ignored_record(group.name, LEFT_OUT))
            continue
        outputs = names.claim(group.name)
        record = _pending_record(group, list(outputs.values()), (settings, sorted(own.items())))
        paths = {to: output / name for to, name in outputs.items()}
        damage = [f"{e.name}: {e.reason}" for e in group.entries if e.kind is Kind.UNREADABLE]
        jobs.append(Job(record, group.inputs, paths, own, request, damage))
    _keep_out_of(archive, output, jobs)
    return Plan(jobs, ignored)


def _suffixes(formats: Sequence[str]) -> dict[str, str]:
    """Map each wanted format to its suffix. One that ends in `.gz` is gzipped."""
    known = {STORE_FORMAT: STORE_SUFFIX} | {each.format: each.suffixes[0] for each in converters()}
    suffixes = {}
    for wanted in formats:
        name = wanted.removesuffix(".gz")
        if name not in known or wanted == f"{STORE_FORMAT}.gz":
            raise UsageError(f"there is no output format {wanted}; choose from {', '.join(known)}")
        suffixes[name] = known[name] + wanted.removeprefix(name)
    return suffixes


def _groups(
    entries: Sequence[Entry], archive: Path, depth: int | None, join_pieces: bool
) -> Iterator[_Group]:
    whole = PurePosixPath(display_name(archive.name) or "archive")
    in_folder: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    beside: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
    alone = []
    for entry in entries:
        parts = entry.name.parts
        if entry.kind is Kind.ARCHIVE:
            yield _Group(entry.name, [entry.path], [entry], None)
        elif depth is not None and len(parts) > depth:
            in_folder[parts[:depth]].append(entry)
        elif entry.kind in _STARTS_A_JOB:
            alone.append(entry)
        elif entry.kind is Kind.SIDE_FILE:
            beside[parts[:-1]].append(entry)
    for own in _joined(alone) if join_pieces else ([entry] for entry in alone):
        members = [*own, *beside[own[0].name.parts[:-1]]]
        names = [entry.name if entry.name.parts else whole for entry in own]
        yield _Group(names[0], [each.path for each in members], members, [n.name for n in names])
    for parts, inside in in_folder.items():
        members = [entry for entry in inside if entry.kind not in (Kind.OTHER, Kind.STORE)]
        if any(entry.kind in _STARTS_A_JOB for entry in members):
            folder = members[0].path.parents[len(members[0].name.parts) - len(parts) - 1]
            captures = [entry for entry in members if entry.kind is Kind.CAPTURE]
            sources = ["/".join(entry.name.parts[len(parts) :]) for entry in captures]
            yield _Group(PurePosixPath(*parts) if parts else whole, [folder], members, sources)


def _joined(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Yield the pieces of each rotated capture together, and every other entry alone."""
    by_folder: dict[Path, dict[Path, Entry]] = defaultdict(dict)
    for entry in entries:
        by_folder[entry.path.parent][entry.path] = entry
    for left in by_folder.values():
        for run in rotated_captures(list(left)):
            yield [left.pop(path) for path in run]
        yield from ([entry] for entry in left.values())


def _refuse_typos(globs: Sequence[str], groups: Sequence[_Group]) -> None:
    """Refuse globs that cannot match. Event tables, and what a tar holds, are not known yet."""
    if all(group.sources is not None for group in groups):
        sources = [source for group in groups for source in group.sources or ()]
        require_matches((glob for glob in globs if not {".", "*"} & set(glob)), sources, [*TABLES])


def _ignored(entries: Sequence[Entry], groups: Sequence[_Group], output: Path) -> Iterator[Record]:
    used = {id(entry) for group in groups for entry in group.entries}
    reasons = {
        Kind.SIDE_FILE: "it is a side file of no capture",
        Kind.CONFIG: "it applies only to a folder that is one job; see --depth",
    }
    for entry in entries:
        if id(entry) not in used and entry.path.resolve() != output:
            yield _ignored_record(entry.name, reasons.get(entry.kind, entry.reason))


def _ignored_record(name: PurePosixPath, reason: str) -> Record:
    return Record(str(name), Status.IGNORED, inputs=[str(name)], error=reason)


def _pending_record(group: _Group, outputs: list[str], settings: object) -> Record:
    inputs = [str(entry.name) for entry in group.entries]
    stamps = [entry.stamps for entry in group.entries]
    return Record(
        str(group.name),
        Status.PENDING,
        inputs=inputs,
        input_bytes=sum(size for own in stamps for size, _ in own),
        outputs=outputs,
        fingerprint=hashlib.sha256(repr((settings, inputs, stamps)).encode()).hexdigest(),
    )


class _OutputNames:
    """Names each output by its input's whole name and a suffix, so `a.pcap` and `a.cap` differ."""

    def __init__(self, groups: Sequence[_Group], suffixes: Mapping[str, str]) -> None:
        self._suffixes = suffixes
        folders = {group.name.parent for group in groups}
        self._taken = {INDEX_NAME, JOURNAL_NAME}
        self._taken.update(str(above) for folder in folders for above in (folder, *folder.parents))

    def claim(self, job: PurePosixPath) -> dict[str, str]:
        stem = str(job)
        # As for the file `a` beside a folder named `a.json`.
        while any(stem + suffix in self._taken for suffix in self._suffixes.values()):
            stem += "~"
        names = {to: stem + suffix for to, suffix in self._suffixes.items()}
        self._taken.update(names.values())
        return names


def _keep_out_of(archive: Path, output: Path, jobs: Sequence[Job]) -> None:
    """The output folder may hold the archive, as long as no output falls into it."""
    if archive.is_relative_to(output):
        for path in (path for job in jobs for path in job.outputs.values()):
            if path.is_relative_to(archive) or archive.is_relative_to(path):
                raise UsageError(f"{path} would be among the inputs; give -o a folder of its own")

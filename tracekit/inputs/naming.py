"""Naming each capture, and giving it a machine and that machine's side files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath

from tracekit.errors import UsageError
from tracekit.inputs.contents import Contents
from tracekit.inputs.walking import FoundCapture
from tracekit.model.reading import SideFile

DEFAULT_MACHINE = "host"


@dataclass(frozen=True)
class NamedCapture:
    """A capture with its name. `home` is the machine that its place among the inputs gives it."""

    source: str
    home: str
    in_machine_folder: bool
    found: FoundCapture
    side_files: Sequence[SideFile]
    # As `Capture.symbol_folders`: the machine's folder, if it has one.
    folder: Mapping[Path, str]
    given_machine: str | None = None
    # For a piece of a rotated capture, as in `PieceFile`.
    times: tuple[int, int] | None = None
    gap: tuple[int, int] | None = None

    @property
    def machine(self) -> str:
        return self.given_machine or self.home

    @property
    def loose(self) -> bool:
        """Tell whether its machine is only a default, which its host name overrides."""
        return not (self.given_machine or self.in_machine_folder)


@dataclass(frozen=True)
class _Place:
    """Where a file is: its input, and the machine's folder, or None if it lies loose."""

    contents: Contents
    path: PurePosixPath
    machine_folder: PurePosixPath | None


def matches_source(glob: str, source: str) -> bool:
    """Tell whether `glob` names the source, or a folder that it is in."""
    folder = glob.rstrip("/") + "/*"
    return glob == source or fnmatchcase(source, glob) or fnmatchcase(source, folder)


def name_captures(inputs: Sequence[Contents], machines: Mapping[str, str]) -> list[NamedCapture]:
    """Name the captures of all inputs. In `machines`, the last glob that matches counts."""
    several_folders = sum(bool(c.folder and c.captures) for c in inputs) > 1
    captures: dict[PurePosixPath, tuple[FoundCapture, _Place]] = {}
    side_files = []
    for contents in inputs:
        wrapper = _wrapper(contents)
        for capture in contents.captures:
            place = _place(contents, capture.relative, wrapper, several_folders)
            captures.setdefault(place.path, (capture, place))
        for relative, side_file in contents.side_files.items():
            side_files.append((side_file, _place(contents, relative, wrapper, several_folders)))
    sources = _shortest_names({p: _source_depth(*entry) for p, entry in captures.items()})
    folders = _shortest_names(
        {place.machine_folder: 1 for _, place in captures.values() if place.machine_folder}
    )
    named = [
        NamedCapture(
            source=sources[path],
            home=folders[place.machine_folder] if place.machine_folder else _default(place),
            in_machine_folder=place.machine_folder is not None,
            found=capture,
            side_files=_side_files_for(place, side_files, set(folders)),
            folder=_real_folder(place),
        )
        for path, (capture, place) in captures.items()
    ]
    return _with_given_machines(named, machines)


def _wrapper(contents: Contents) -> tuple[str, ...]:
    """Find the folders that only wrap the machines' own, as an archive's top folder does."""
    parents = [capture.relative.parent.parts for capture in contents.captures]
    common = _common_start(parents)
    return common[:-1] if all(parent == common for parent in parents) else common


def _common_start(paths: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return tuple(parts[0] for parts in levels)


def _place(
    contents: Contents, relative: PurePosixPath, wrapper: tuple[str, ...], several_folders: bool
) -> _Place:
    folders = relative.parent.parts
    machine_folder = None
    if len(folders) > len(wrapper):
        machine_folder = contents.location.joinpath(*folders[: len(wrapper) + 1])
    elif several_folders and contents.folder is not None:
        machine_folder = contents.location.joinpath(*wrapper)
    return _Place(contents, contents.location / relative, machine_folder)


def _source_depth(capture: FoundCapture, place: _Place) -> int:
    hidden = len(_wrapper(place.contents)) if place.contents.is_archive else 0
    return len(capture.relative.parts) - hidden


def _shortest_names(depths: Mapping[PurePosixPath, int]) -> dict[PurePosixPath, str]:
    """Name each path by that many of its last parts, and by more only to tell two apart."""
    depths = dict(depths)
    while True:
        names = {path: str(PurePosixPath(*path.parts[-depth:])) for path, depth in depths.items()}
        uses = Counter(names.values())
        clashing = [path for path, name in names.items() if uses[name] > 1]
        if not clashing:
            return names
        for path in clashing:
            depths[path] += 1


def _default(place: _Place) -> str:
    return (place.contents.folder and place.contents.location.name) or DEFAULT_MACHINE


def _real_folder(place: _Place) -> dict[Path, str]:
    """Map the machine's folder on disk, which may be temporary, to its name in the input."""
    contents = place.contents
    if contents.folder is None:
        return {}
    relative = (place.machine_folder or contents.location).relative_to(contents.location)
    return {contents.folder / relative: str(relative)}


def _side_files_for(
    capture: _Place, side_files: Sequence[tuple[SideFile, _Place]], machines: set[PurePosixPath]
) -> list[SideFile]:
    """A machine has its own side files. Of those in no machine's folder, it shares the `xl` ones.

    Symbols are shared only when there is just one machine that they can be for.
    """

    def belongs(file: SideFile, place: _Place) -> bool:
        if place.machine_folder in machines:
            return place.machine_folder == capture.machine_folder
        if capture.machine_folder is None or len(machines) == 1:
            return True
        return file.kind.startswith("xl-") or file.kind == "elf"

    def distance(entry: tuple[SideFile, _Place]) -> tuple[int, int]:
        parts = entry[1].path.parent.parts
        return -len(_common_start([parts, capture.path.parent.parts])), len(parts)

    return [file for file, place in sorted(side_files, key=distance) if belongs(file, place)]


def _with_given_machines(
    captures: list[NamedCapture], machines: Mapping[str, str]
) -> list[NamedCapture]:
    given: dict[str, str] = {}
    sources = [capture.source for capture in captures]
    for glob, machine in machines.items():
        if not (matching := [source for source in sources if matches_source(glob, source)]):
            listed = ", ".join(sources)
            raise UsageError(f"--machine {glob} matches no source; the sources are {listed}")
        given |= dict.fromkeys(matching, machine)
    return [replace(capture, given_machine=given.get(capture.source)) for capture in captures]

"""Options that name sources, written once for the many traces of an archive."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tracekit.errors import UsageError
from tracekit.inputs.naming import matches_source
from tracekit.pipeline.load import LoadedTrace, load_trace
from tracekit.pipeline.select import UnmatchedGlobError

_PAIRS = ("machine", "offset")
_NAMING_SOURCES = ("only", "skip", "reference", *_PAIRS)


class SourceOptions:
    """Gives each job only those options that name its own sources.

    `--skip hog` is an error in a trace without such a source, but not in an archive with one.
    A pattern that matches no source of any job is passed to all: it names tables, or is a typo.
    """

    def __init__(self, options: Mapping[str, Any], jobs: Sequence[Sequence[str]]) -> None:
        self._options = {name: value for name, value in options.items() if value is not None}
        everywhere = {source for sources in jobs for source in sources}
        self._about_sources = {
            (name, value): pattern
            for name in _NAMING_SOURCES
            for value in self._values(name)
            for pattern in [value.rpartition("=")[0] if name in _PAIRS else value]
            if any(matches_source(pattern, source) for source in everywhere)
        }

    def for_sources(self, sources: Sequence[str] | None) -> dict[str, Any] | None:
        """Return a job's options, or None if they leave out all of its sources."""
        options = dict(self._options)
        if not sources or not self._about_sources:
            return options
        kept = self._matching("only", sources)
        if not any(name == "only" for name, _ in self._about_sources):
            kept = set(sources)
        if not kept - self._matching("skip", sources):
            return None
        for (name, value), pattern in self._about_sources.items():
            if not any(matches_source(pattern, source) for source in sources):
                given = options.pop(name)
                if not isinstance(given, str):
                    options[name] = [other for other in given if other != value]
        return options

    def _values(self, name: str) -> Sequence[str]:
        given = self._options.get(name, ())
        return [given] if isinstance(given, str) else given

    def _matching(self, name: str, sources: Sequence[str]) -> set[str]:
        globs = self._values(name)
        return {source for source in sources for glob in globs if matches_source(glob, source)}


def load_one_of_many(inputs: Sequence[Path], options: Mapping[str, Any]) -> LoadedTrace:
    """Load a trace, dropping globs that match nothing in it, unless that is all of `--only`."""
    try:
        return load_trace(inputs, options)
    except UnmatchedGlobError as error:
        only, skip = (
            [glob for glob in options.get(name) or () if glob != error.glob]
            for name in ("only", "skip")
        )
        if options.get("only") and not only:
            raise
    return load_one_of_many(inputs, {**options, "only": only, "skip": skip})


def require_matches(globs: Iterable[str], sources: Sequence[str], tables: Sequence[str]) -> None:
    """Refuse a glob that matches nothing in the whole archive."""
    for glob in globs:
        if not any(fnmatchcase(table, glob) for table in tables) and not any(
            matches_source(glob, source) for source in sources
        ):
            raise UsageError(f"{glob} matches no source or table in the archive")

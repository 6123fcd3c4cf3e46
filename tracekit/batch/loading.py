"""Loading one trace of many, under `--only` and `--skip` that were written for them all."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tracekit.errors import UsageError
from tracekit.inputs.naming import matches_source
from tracekit.pipeline.load import LoadedTrace, load_trace
from tracekit.pipeline.select import UnmatchedGlobError


def load_one_of_many(inputs: Sequence[Path], options: Mapping[str, Any]) -> LoadedTrace:
    """A glob may match nothing here. `UnmatchedGlobError` means that all of `--only` does not."""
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

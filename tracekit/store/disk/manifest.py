"""A store's `manifest.json`, and the names of its files."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tracekit.errors import InputError

STORE_FORMAT, STORE_SUFFIX = "store", ".tracekit"
MANIFEST_NAME = "manifest.json"

# A new minor version only adds tables or columns. A new major one needs a migration.
FORMAT_MAJOR, FORMAT_MINOR = 1, 1
FORMAT_VERSION = f"{FORMAT_MAJOR}.{FORMAT_MINOR}"

_LONGEST_FILE_STEM = 200


@dataclass(frozen=True)
class Manifest:
    """`tables` gives the row count of each table that has a file."""

    format_version: str
    tracekit_version: str
    options: dict[str, Any]
    tables: dict[str, int]

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2, default=str).encode() + b"\n"


def is_store(path: Path) -> bool:
    """Tell a store from a folder that holds some other program's manifest."""
    try:
        with (path / MANIFEST_NAME).open("rb") as file:
            return b'"tracekit_version"' in file.read(1 << 20)
    except OSError:
        return False


def foreign_entries(store: Path) -> list[str]:
    """List what someone else has put in a store, apart from hidden files such as `.DS_Store`."""
    try:
        own = {MANIFEST_NAME, *map(table_file_name, read_manifest(store).tables)}
    except InputError:
        own = {MANIFEST_NAME, *(path.name for path in store.glob("*.parquet"))}
    return sorted(p.name for p in store.iterdir() if p.name not in own and p.name[0] != ".")


def read_manifest(store: Path) -> Manifest:
    path = store / MANIFEST_NAME
    try:
        fields = json.loads(path.read_bytes())
        version, writer = str(fields["format_version"]), str(fields["tracekit_version"])
        if int(version.partition(".")[0]) > FORMAT_MAJOR:
            raise InputError(
                str(store),
                f"this store has format version {version}, written by tracekit {writer}, "
                f"and this tracekit reads up to {FORMAT_MAJOR}.x",
                "upgrade tracekit",
            )
        return Manifest(version, writer, dict(fields["options"]), dict(fields["tables"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"the store's manifest is damaged ({error})"
        raise InputError(str(path), cause, "convert the captures again") from error


def table_file_name(table: str) -> str:
    """Event tables are named by captures, so their names may hold anything."""
    stem = quote(table, safe="")
    if len(stem) > _LONGEST_FILE_STEM:
        import hashlib

        stem = f"{stem[:_LONGEST_FILE_STEM]}-{hashlib.sha256(stem.encode()).hexdigest()[:16]}"
    return f"{stem}.parquet"

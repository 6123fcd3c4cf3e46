"""The record of a batch: a Parquet index, and a journal of what finished since it was written."""

import errno
import fcntl
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.errors import TracekitError
from tracekit.store.disk.atomic import whole_file

INDEX_NAME = "index.parquet"
JOURNAL_NAME = ".tracekit-journal"

_CHECKPOINT_SECONDS = 30
# The workers of a batch that was just killed hold its lock for a moment longer.
_LOCK_PATIENCE_SECONDS = 3


class Status(StrEnum):
    DONE = "done"
    WARNED = "warned"
    FAILED = "failed"
    PENDING = "pending"
    IGNORED = "ignored"
    GONE = "gone"


@dataclass(frozen=True)
class Record:
    """A row of the index. `inputs` are relative to the archive, and `outputs` to the index."""

    job: str
    status: str
    inputs: Sequence[str] = field(default_factory=list)
    input_bytes: int | None = None
    outputs: Sequence[str] = field(default_factory=list)
    output_bytes: int | None = None
    sources: int | None = None
    records: int | None = None
    warnings: Sequence[str] = field(default_factory=list)
    error: str | None = None
    seconds: float | None = None
    # A hash of all that decides the outputs.
    fingerprint: str | None = None
    # Of the first row of `verdicts`. `verdict` is its `message`.
    cause: str | None = None
    culprit: str | None = None
    verdict: str | None = None


_TEXTS = pa.list_(pa.string())
SCHEMA = pa.schema(
    {
        "job": pa.string(),
        "status": pa.string(),
        "inputs": _TEXTS,
        "input_bytes": pa.int64(),
        "outputs": _TEXTS,
        "output_bytes": pa.int64(),
        "sources": pa.int64(),
        "records": pa.int64(),
        "warnings": _TEXTS,
        "error": pa.string(),
        "seconds": pa.float64(),
        "fingerprint": pa.string(),
        "cause": pa.string(),
        "culprit": pa.string(),
        "verdict": pa.string(),
    }
)


def as_table(records: Sequence[Record]) -> pa.Table:
    return pa.Table.from_pylist([vars(record) for record in records], SCHEMA)


def read_records(folder: Path) -> dict[str, Record]:
    """Return the latest record of each job. What is damaged is forgotten, and so done again."""
    rows, path = [], folder / INDEX_NAME
    with suppress(OSError, pa.ArrowException), pq.ParquetFile(path) as file:
        if not {"job", "fingerprint"} <= set(file.schema_arrow.names):
            raise TracekitError(f"{path} is not the index of a batch; choose another output")
        rows = file.read(SCHEMA.names, use_threads=False).to_pylist()
    records = [Record(**row) for row in rows]
    with suppress(OSError):
        for line in (folder / JOURNAL_NAME).read_bytes().splitlines():
            with suppress(ValueError, TypeError):
                records.append(Record(**json.loads(line)))
    return {record.job: record for record in records}


class Index:
    """The rows of a running batch. Whatever `add` was given survives `kill -9`."""

    def __init__(self, folder: Path, journal: TextIO) -> None:
        self._folder = folder
        self._journal = journal
        self._saved_at = time.monotonic()
        self.records = read_records(folder)

    def add(self, record: Record) -> None:
        self.records[record.job] = record
        print(json.dumps(vars(record)), file=self._journal, flush=True)
        if time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
            self.save()

    def save(self) -> None:
        table = as_table([self.records[job] for job in sorted(self.records)])
        with whole_file(self._folder / INDEX_NAME) as file:
            pq.write_table(table, file, compression="zstd")
        self._journal.truncate(0)
        self._saved_at = time.monotonic()


@contextmanager
def locked_index(folder: Path) -> Iterator[Index]:
    """Keep other batches out of the folder, and save the index however the block ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / JOURNAL_NAME).open("a") as journal:
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while not _try_lock(journal):
            if time.monotonic() > deadline:
                raise TracekitError(f"another batch is writing to {folder}; wait for it to end")
            time.sleep(0.05)
        index = Index(folder, journal)
        try:
            yield index
        finally:
            index.save()


def _try_lock(file: TextIO) -> bool:
    """A file system without locks is no reason to refuse the work."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True

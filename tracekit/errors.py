"""The errors that reach a user. Each reads as one line."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache


class TracekitError(Exception):
    """Nothing useful could be done. The message says why and what to try."""


class UsageError(TracekitError):
    """An option is malformed, or does not fit the inputs."""


class InputError(TracekitError):
    """A file cannot be read at all. Lesser damage is a diagnostic instead."""

    def __init__(self, file: str, cause: str, advice: str, offset: int | None = None) -> None:
        super().__init__(file, cause, advice, offset)
        self.file = file
        self.cause = cause
        self.advice = advice
        self.offset = offset

    def __str__(self) -> str:
        place = self.file if self.offset is None else f"{self.file}, offset {self.offset}"
        return f"{place}: {self.cause}; {self.advice}"


def describe_fault(error: BaseException) -> str:
    """Put any exception on one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, TracekitError) else f"{type(error).__name__}: {text}"


@cache
def check_temporary_folder() -> None:
    """Warn once of an unusable `TMPDIR`. Python silently takes another, which may be too small."""
    if wanted := os.environ.get("TMPDIR"):
        try:
            tempfile.TemporaryFile(dir=wanted).close()
        except OSError as error:
            message = "cannot write to TMPDIR, %s (%s); temporary files go to %s instead"
            logging.getLogger("tracekit").warning(
                message, wanted, error.strerror, tempfile.gettempdir()
            )


@contextmanager
def writing_temporary_files() -> Iterator[None]:
    """Explain a full temporary folder, which must not pass for damage in the input."""
    try:
        yield
    except OSError as error:
        raise TracekitError(
            f"cannot write to the temporary folder {tempfile.gettempdir()}: "
            f"{error.strerror}; free some space, or set TMPDIR"
        ) from error

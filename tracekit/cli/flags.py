"""The flags that mean the same on every command."""

import inspect
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tracekit.cli.terminal import print_ignored, print_warnings
from tracekit.errors import TracekitError, UsageError
from tracekit.model.diagnostics import Diagnostic, DiagnosticLog
from tracekit.model.options import DECODING_OPTIONS, KeptEvents
from tracekit.pipeline.progress import Progress

if TYPE_CHECKING:
    from tracekit.batch.execution import Execution
    from tracekit.pipeline.load import LoadedTrace


class RowFormat(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


Inputs = Annotated[
    list[str],
    Argument(metavar="INPUT...", help="Captures, folders, archives, - for stdin, or one store."),
]
FormatFlag = Annotated[RowFormat, Option("--format", help="How to print rows.")]
AllEventsFlag = Annotated[
    bool, Option("--all-events", help="Also draw each raw record that no state or slice shows.")
]
JobsFlag = Annotated[
    int | None,
    Option(
        "--jobs", "-j", metavar="N", min=1, help="Processes to use. By default, as many as fit."
    ),
]
SchedulerFlag = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run on this Dask cluster, which must see the same paths."),
]
TimeoutFlag = Annotated[
    str | None,
    Option(metavar="DURATION", help="Stop a job that takes longer: seconds, or such as 5m."),
]


def _trace_flags(
    start: Annotated[
        str | None,
        Option(metavar="TIME", help="Keep from here: 1.5s into the trace, or an ISO 8601 time."),
    ] = None,
    end: Annotated[str | None, Option(metavar="TIME", help="Keep up to here.")] = None,
    slowest: Annotated[
        int | None, Option(metavar="N", help="Keep the time around the N slowest exchanges.")
    ] = None,
    exchange: Annotated[
        int | None, Option(metavar="ID", help="Keep this exchange's traffic, and its time.")
    ] = None,
    connection: Annotated[
        int | None, Option(metavar="ID", help="Keep this connection's traffic, and its time.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Keep only these sources or tables.")
    ] = None,
    skip: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Leave out these sources or tables.")
    ] = None,
    machine: Annotated[
        list[str] | None, Option(metavar="GLOB=NAME", help="Say which machine recorded sources.")
    ] = None,
    domain: Annotated[
        list[str] | None,
        Option(metavar="MACHINE=ID", help="Say which domain or QEMU a machine is."),
    ] = None,
    tsc_hz: Annotated[
        str | None, Option(metavar="HZ", help="The rate of the xentrace's cycle counter.")
    ] = None,
    offset: Annotated[
        list[str] | None,
        Option(metavar="SOURCE=DURATION", help="Move a source by hand; positive is later."),
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="SOURCE", help="The source whose clock is the timeline.")
    ] = None,
    no_correlate: Annotated[
        bool,
        Option("--no-correlate", help="Trust each source's clock; derive nothing across them."),
    ] = False,
    symfs: Annotated[
        Path | None, Option(metavar="DIR", help="A folder that mirrors the recorded binaries.")
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="The memory budget, such as 2GB. The rest spills to TMPDIR."),
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on any warning.")] = False,
) -> None:
    """Only its signature is used, by `_with_flags`."""


@dataclass(frozen=True)
class TraceFlags:
    """The common flags, as given. `options` are the keywords of `tracekit.load`."""

    options: dict[str, Any]
    strict: bool

    def load(
        self, inputs: list[str], progress: Progress, kept: KeptEvents = KeptEvents.ALL
    ) -> "LoadedTrace":
        from tracekit.pipeline.load import load_trace

        return load_trace(inputs, self.options, progress, kept)

    def warn(self, diagnostics: Iterable[Diagnostic]) -> None:
        """Print the warnings, and fail on them under `--strict`."""
        if (count := print_warnings(diagnostics)) and self.strict:
            raise TracekitError(f"--strict is set, and there were warnings ({count})")

    def reviewer(self, trace: "LoadedTrace", progress: Progress) -> Callable[[DiagnosticLog], None]:
        """Make the `review` for an export, so that `--strict` fails before any output appears."""

        def review(unwritten: DiagnosticLog) -> None:
            progress.end()
            print_ignored(trace.log)
            self.warn([*trace.log, *unwritten])

        return review


def with_trace_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the common flags, gathered in its first parameter as `TraceFlags`."""
    return _with_flags(command, left_out=())


def with_store_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The same for a command that reads only stores, which are decoded already."""
    return _with_flags(command, left_out=DECODING_OPTIONS)


def _with_flags(command: Callable[..., None], left_out: Collection[str]) -> Callable[..., None]:
    every = inspect.signature(_trace_flags).parameters
    _, *own = inspect.signature(command).parameters.values()
    # A command may give a flag its own meaning, as `latency` does to `--exchange`.
    left_out = {*left_out, *(parameter.name for parameter in own)}
    common = {name: parameter for name, parameter in every.items() if name not in left_out}
    parameters = [*own, *common.values()]

    @wraps(command)
    def run(**arguments: Any) -> None:
        from tracekit.pipeline.options import limit_memory

        given = {name: arguments.pop(name) for name in common}
        limit_memory(given.pop("memory"))
        strict = given.pop("strict")
        options = {name: value for name, value in given.items() if value is not False}
        command(TraceFlags(options, strict), **arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def execution(jobs: int | None, scheduler: str | None, timeout: str | None) -> "Execution":
    from tracekit.batch.execution import Execution

    if jobs and scheduler:
        raise UsageError("--jobs does not apply with --scheduler; size the workers themselves")
    return Execution(jobs, scheduler, None if timeout is None else _seconds(timeout))


def _seconds(timeout: str) -> float:
    from tracekit.pipeline.options import parse_duration

    try:
        ns = parse_duration(f"{timeout}s" if timeout[-1:].isdigit() else timeout)
    except ValueError as error:
        raise UsageError(f"--timeout {timeout}: {error}") from error
    if ns <= 0:
        raise UsageError(f"--timeout {timeout}: give a duration above zero")
    return ns / 1e9

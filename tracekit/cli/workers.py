"""The flags that say where parallel work runs."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from tracekit.errors import UsageError

if TYPE_CHECKING:
    from tracekit.batch.execution import Execution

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

"""What `tracekit latency` shows of spans: the endpoints, and one trace's critical path."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from tracekit.analysis.latency.summary import summarise_latency
from tracekit.analysis.overview import start_of
from tracekit.analysis.requests.critical_path import CriticalPath, Step, critical_path
from tracekit.analysis.requests.endpoints import endpoints
from tracekit.cli.flags import RowFormat
from tracekit.cli.screens.latency import print_latency
from tracekit.cli.screens.rows import print_rows
from tracekit.cli.terminal import print_table, styled
from tracekit.errors import TracekitError
from tracekit.model.catalog.waits import KINDS
from tracekit.model.tables import Tables
from tracekit.pipeline.load import LoadedTrace
from tracekit.text import (
    counted,
    format_count,
    format_duration,
    format_share,
    format_time,
    printable,
    shortened,
)

_MOST_ROWS, _ROWS_IN_BRIEF = 10, 3
_SPAN_FORMATS = ("otlp", "jaeger", "zipkin")
_LONGEST_NAME = 48
_SHARES = {"server_share": "in server", "vcpu_share": "vCPU wait", "thread_share": "thread wait"}
_TIMES = ("p50", "p90", "p99", "max")
_CAUSE_NAMES = dict(kind.path_step for kind in KINDS.values())


def request_view(
    trace: LoadedTrace, trace_id: str | None, every_endpoint: bool, row_format: RowFormat
) -> Callable[[], None] | None:
    """Compute what was asked of spans, and return what prints it. None leaves it to exchanges."""
    as_rows = row_format is not RowFormat.TABLE
    if trace_id is not None:
        path = critical_path(trace.unselected, trace_id)
        return (
            partial(print_rows, path.rows(), row_format) if as_rows else partial(_print_path, path)
        )
    if not every_endpoint and any(map(trace.tables.has_rows, ("exchanges", "connections"))):
        return None
    if not trace.tables.has_rows("spans"):
        if every_endpoint:
            raise TracekitError(
                "there are no endpoints; add span files, or a capture of HTTP or DNS"
            )
        return None
    found = endpoints(trace.tables)
    if as_rows:
        return partial(print_rows, found, row_format)
    if every_endpoint:
        return partial(_print_endpoints, found, len(found))
    latency = summarise_latency(trace.tables, trace.unselected)

    def show() -> None:
        print_latency(latency, start_of(trace.unselected))
        if len(found):
            print()
            _print_endpoints(found, _MOST_ROWS)

    return show


def endpoints_in_brief(tables: Tables) -> None:
    """Print the first few endpoints, if span files have any, to follow the verdict."""
    if any(row["format"] in _SPAN_FORMATS for row in tables.rows("sources")):
        print()
        _print_endpoints(endpoints(tables), _ROWS_IN_BRIEF)


def _print_endpoints(found: pa.Table, most: int) -> None:
    rows = found.slice(0, most).to_pylist()
    shares = [name for name in _SHARES if any(row[name] is not None for row in rows)]
    header = [
        "service",
        "endpoint",
        "requests",
        "errors",
        *_TIMES,
        *map(_SHARES.__getitem__, shares),
    ]
    print_table([*header, "slowest trace"], [_endpoint_cells(row, shares) for row in rows])
    more = f"--endpoints lists all {len(found):,}; " if len(found) > len(rows) else ""
    print(styled(f"Timed as callers saw them. {more}--trace-id ID shows a critical path.", "dim"))


def _endpoint_cells(row: dict[str, Any], shares: list[str]) -> list[object]:
    times = [row[f"{name}_ns"] for name in _TIMES]
    return [
        shortened(row["service"], _LONGEST_NAME),
        shortened(row["endpoint"], _LONGEST_NAME),
        format_count(row["requests"]),
        format_count(row["errors"]),
        *(None if ns is None else format_duration(ns) for ns in times),
        *(format_share(row[name]) for name in shares),
        row["slowest_trace_id"],
    ]


def _print_path(path: CriticalPath) -> None:
    whole, steps = path.dur, path.by_span()
    print(
        f"Trace {path.trace_id}: {format_duration(whole)}, {counted(path.span_count, 'span')} in "
        f"{counted(path.services, 'service')}"
        + (f", from {format_time(path.steps[0].ts)}" if steps else "")
    )
    if not steps:
        return
    top = steps[0]
    place = f" in {top.service or 'an unknown service'}, {top.name}" if top.span_id else ""
    share = format_share(top.dur, whole)
    verdict = f"Longest on the critical path: {_cause(top)}{place}, {share}"
    print(styled(printable(verdict), "bold"), end="\n\n")
    print_table(
        ["spent on", "time", "share"],
        [
            [_CAUSE_NAMES.get(cause, cause), format_duration(dur), format_share(dur, whole)]
            for cause, dur in path.by_cause()
        ],
    )
    print()
    print_table(
        ["service", "span", "spent on", "time", "share"],
        [
            [
                shortened(step.service, _LONGEST_NAME),
                shortened(step.name, _LONGEST_NAME),
                _cause(step),
                format_duration(step.dur),
                format_share(step.dur, whole),
            ]
            for step in steps[:_MOST_ROWS]
        ],
    )
    if rest := steps[_MOST_ROWS:]:
        dur = format_duration(sum(step.dur for step in rest))
        print(f"and {len(rest):,} more, with {dur}; --format csv lists every step")
    if not path.has_scheduling:
        print(
            "\nNo capture shows this trace's scheduling, so any wait for a CPU counts as work or "
            "network.\nTo tell them apart, record its machines with `tracekit record-script`."
        )


def _cause(step: Step) -> str:
    cause = _CAUSE_NAMES.get(step.cause, step.cause)
    return f"{cause} (behind {step.holder})" if step.holder else cause

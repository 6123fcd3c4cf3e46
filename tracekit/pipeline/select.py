"""What `--only`, `--skip`, `--start`, `--end`, `--slowest` and the ids of traffic keep."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tracekit.columns.intervals import ALL_TIME, Window, intersection, union
from tracekit.errors import TracekitError, UsageError
from tracekit.inputs.naming import matches_source
from tracekit.model.catalog import TABLES, overview
from tracekit.model.options import Moment, Options
from tracekit.model.schema import is_event_table, is_public
from tracekit.model.tables import Tables
from tracekit.pipeline import select_traffic
from tracekit.store.memory.layer import Layer
from tracekit.store.memory.selected import SelectedTables, Selection, Traffic

_OVERVIEW_TABLES = frozenset(table.name for table in overview.TABLES)

# Beside an exchange or a connection, this much more of the trace is kept.
MARGIN_NS = 5_000_000

_EARLIEST, _LATEST = ALL_TIME


class UnmatchedGlobError(UsageError):
    def __init__(self, glob: str) -> None:
        super().__init__(glob)
        self.glob = glob

    def __str__(self) -> str:
        return f"{self.glob} matches no source or table; `tracekit info` lists them"


def hidden_sources(sources: Sequence[str], options: Options) -> frozenset[str]:
    def matching(globs: Iterable[str]) -> set[str]:
        return {source for source in sources for glob in globs if matches_source(glob, source)}

    kept = (matching(options.only) or set(sources)) - matching(options.skip)
    if sources and not kept:
        raise UsageError("--only and --skip leave no source to read")
    return frozenset(sources) - kept


def select(tables: Layer, all_sources: Sequence[str], options: Options) -> Selection:
    """`all_sources` also lists those that were left undecoded because they are hidden."""
    names = [name for name in (*TABLES, *tables.event_tables()) if is_public(name)]
    for glob in (*options.only, *options.skip):
        if not _tables_matching([glob], names) and not any(
            matches_source(glob, source) for source in all_sources
        ):
            raise UnmatchedGlobError(glob)
    hidden = _tables_matching(options.skip, names)
    if only := _tables_matching(options.only, names):
        hidden |= set(names) - only - ({"stacks"} if "samples" in only else set())
    if "vcpu_states" in hidden:
        hidden.add("_vcpu_edge_states")
    if "findings" in hidden:
        hidden.add("_finding_cases")
    streams = {row["source"]: row["stream"] for row in tables.rows("sources")}
    unwanted = hidden_sources(all_sources, options) & streams.keys()
    traffic, windows = _traffic_and_windows(tables, options)
    return Selection(
        frozenset(unwanted),
        frozenset(hidden - _OVERVIEW_TABLES),
        windows,
        frozenset(unwanted & {streams[source] for source in streams.keys() - unwanted}),
        traffic,
    )


def _tables_matching(globs: Sequence[str], names: Sequence[str]) -> set[str]:
    matched = {name for name in names for glob in globs if fnmatchcase(name, glob)}
    return matched | set(filter(is_event_table, names)) if "events" in matched else matched


def _traffic_and_windows(
    tables: Layer, options: Options
) -> tuple[Traffic | None, list[Window] | None]:
    if options.exchange is not None and options.connection is not None:
        raise UsageError("--exchange names one exchange, so leave out --connection")
    if options.exchange is not None:
        traffic, (start, end) = select_traffic.of_exchange(tables, options.exchange)
    elif options.connection is not None:
        traffic, (start, end) = select_traffic.of_connection(tables, options.connection)
    else:
        return None, _windows(tables, options)
    others = _windows(SelectedTables(tables, Selection(traffic=traffic)), options) or [ALL_TIME]
    if not (windows := intersection([(start - MARGIN_NS, end + MARGIN_NS)], others)):
        raise UsageError("--start and --end leave nothing of that exchange or connection")
    return traffic, windows


def _windows(tables: Tables, options: Options) -> list[Window] | None:
    if options.start is None and options.end is None:
        return None if options.slowest is None else _slowest(tables, options.slowest, ALL_TIME)
    sources = [row for row in tables.rows("sources") if row["_first_ts"] is not None]
    first = min((row["_first_ts"] for row in sources), default=0)
    last = max((row["_last_ts"] for row in sources), default=0)

    def on_timeline(moment: Moment | None, default: int) -> int:
        if moment is None:
            return default
        return min(moment.ns if moment.absolute else first + moment.ns, _LATEST)

    start, end = on_timeline(options.start, _EARLIEST), on_timeline(options.end, _LATEST)
    if start >= end:
        raise UsageError("--start must come before --end")
    if start > last or end <= first:
        raise UsageError(
            f"--start and --end leave nothing of this trace, which lasts {(last - first) / 1e9:g} s"
            "; `tracekit info` shows when it starts"
        )
    if options.slowest is None:
        return [(start, end)]
    return _slowest(tables, options.slowest, (start, end))


def _slowest(tables: Tables, count: int, within: Window) -> list[Window]:
    slowest = tables.sql(
        f"select ts, dur from exchanges where dur is not null and ts >= {within[0]} "
        f"and ts < {within[1]} order by dur desc, ts limit {count}"
    ).to_pylist()
    if not slowest:
        raise TracekitError("--slowest needs requests with their replies, and this trace has none")
    return union(
        (
            max(row["ts"] - MARGIN_NS, within[0]),
            min(row["ts"] + row["dur"] + MARGIN_NS, within[1]),
        )
        for row in slowest
    )

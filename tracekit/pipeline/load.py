"""The one way through: find inputs, decode, solve clocks, derive, select."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency import VERDICTS
from tracekit.columns.spool import Spool
from tracekit.correlate.clocks.solve import solve_clocks
from tracekit.correlate.derivations import derivations
from tracekit.errors import InputError, UsageError
from tracekit.formats import pcap
from tracekit.formats.binary.text import decode_text
from tracekit.inputs.contents import STDIN, Contents, Walker
from tracekit.inputs.files import InputFile, display_name
from tracekit.inputs.naming import name_captures
from tracekit.inputs.reopening import Originals
from tracekit.inputs.streams import for_streams, join_pieces
from tracekit.inputs.workspace import Workspace
from tracekit.model.clocks import ClockPiece, place
from tracekit.model.diagnostics import DiagnosticLog, Problem
from tracekit.model.options import DECODING_OPTIONS, KeptEvents, Options
from tracekit.model.tables import Parameters, Tables, unselected
from tracekit.pipeline.decode import Decoded, decode
from tracekit.pipeline.options import check_options, combine, flag, read_config
from tracekit.pipeline.progress import Progress
from tracekit.pipeline.registry import readers
from tracekit.pipeline.select import hidden_sources, select
from tracekit.store.disk.manifest import is_store
from tracekit.store.memory.decoded import DecodedTables
from tracekit.store.memory.derived import DerivedTables
from tracekit.store.memory.layer import Layer
from tracekit.store.memory.pieces import as_files, as_streams
from tracekit.store.memory.selected import SelectedTables, Selection

Input = str | os.PathLike[str]

NO_CAPTURE = "it holds no capture"


@dataclass(frozen=True)
class LoadedTrace:
    """`log` holds what has been reported so far, and grows as tables are derived."""

    tables: Tables
    log: DiagnosticLog
    # What was set, as a store's manifest records it.
    options: dict[str, Any]
    # Every file and folder that was read, which no output may replace.
    input_paths: Sequence[Path]
    # The way back to its captures. A store has none.
    originals: Originals | None = None

    @property
    def unselected(self) -> Tables:
        return unselected(self.tables)

    def query(self, sql: str, parameters: Parameters | None = None) -> pa.RecordBatchReader:
        """Run a user's SQL, which may take the machine's memory."""
        from tracekit.store.sql.running import run_query

        return run_query(self.tables, sql, {}, budgeted=False, parameters=parameters)


def load_trace(
    inputs: Sequence[Input],
    given: Mapping[str, object],
    progress: Progress | None = None,
    kept_events: KeptEvents = KeptEvents.ALL,
) -> LoadedTrace:
    """`given` holds the options as the user wrote them."""
    checked = check_options(given)
    if not inputs:
        raise UsageError("name at least one capture, folder, archive or store")
    if inputs.count(STDIN) > 1:
        raise UsageError("`-` can be named only once, as there is one standard input")
    if store := next((Path(item) for item in inputs if is_store(Path(item))), None):
        if len(inputs) > 1:
            raise UsageError(f"the store {store} can only be read alone; pass its captures instead")
        return _load_store(store, checked)
    workspace = Workspace(DiagnosticLog())
    try:
        return _load_captures(inputs, checked, kept_events, workspace, progress or Progress())
    finally:
        workspace.close()


def options_for_another_run(path: Input, given: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what is true of one run only: its times, clocks and domain ids."""
    shared = ("only", "skip") if is_store(Path(path)) else ("only", "skip", "machine", "symfs")
    return {name: value for name, value in given.items() if name in shared}


def _load_store(store: Path, checked: dict[str, Any]) -> LoadedTrace:
    from tracekit.store.disk.stored import StoredTables

    if fixed := [flag(name) for name in DECODING_OPTIONS if checked.get(name)]:
        raise UsageError(f"{fixed[0]} cannot change a store; convert its captures again instead")
    stored, log = StoredTables(store), DiagnosticLog()
    for row in stored.rows("diagnostics"):
        problem = Problem(row["code"], row["severity"], "{message}")
        log.report(problem, row["count"], row["source"], message=row["message"])
    options = combine(checked)
    sources = [row["source"] for row in stored.rows("sources")]
    # A store of format 1.0 has no verdicts, but most of what they are made from.
    missing = [] if stored.has_rows("verdicts") else [VERDICTS]
    tables = DerivedTables(stored, missing, log, Spool())
    recorded = stored.manifest.options | _set_fields(options)
    return _selected(tables, select(tables, sources, options), log, recorded, [store])


def _load_captures(
    inputs: Sequence[Input],
    checked: dict[str, Any],
    kept_events: KeptEvents,
    workspace: Workspace,
    progress: Progress,
) -> LoadedTrace:
    log, walker = workspace.log, Walker(readers(), workspace)
    progress.begin("Looking for captures")
    contents = [walker.contents_of(item) for item in inputs]
    _require_captures(inputs, contents, walker)
    configs = [_read_config(file) for found in contents for file in found.configs]
    options = combine(*configs, checked)
    captures = name_captures(contents, options.machine)
    sources = [capture.source for capture in captures]
    hidden = hidden_sources(sources, options)
    if options.only or options.skip:
        # A glob may name an event table, and must match something.
        kept_events = KeptEvents.ALL
    shown = [capture for capture in captures if capture.source not in hidden]
    streams = join_pieces(shown, options, log)
    decoded = decode(streams, options, kept_events, log, progress)
    progress.begin("Aligning clocks")
    files = _placed(decoded, for_streams(options, streams), log)
    derived = DerivedTables(
        as_streams(files), [*derivations(options), VERDICTS], log, decoded.spool
    )
    tables = as_files(derived, files)
    paths = [*map(Path, inputs), *(path for found in contents for path in found.paths)]
    trace = _selected(tables, select(tables, sources, options), log, _set_fields(options), paths)
    with_packets = [capture for capture in shown if capture.found.reader in pcap.READERS]
    return replace(trace, originals=Originals(inputs, contents, with_packets, walker))


def _require_captures(inputs: Sequence[Input], found: Sequence[Contents], walker: Walker) -> None:
    """Side files may come as inputs of their own, but each input must bring something."""
    has_captures = any(contents.captures for contents in found)
    for item, contents in zip(inputs, found, strict=True):
        if not (has_captures and contents.paths):
            if walker.failures:
                raise walker.failures[0]
            cause = NO_CAPTURE if contents.folder else "it is a side file, not a capture"
            name = display_name(item)
            raise InputError(name, cause, walker.why_empty(contents))


def _read_config(file: InputFile) -> dict[str, Any]:
    return read_config(decode_text(file.unpacked().read_bytes()), file.name, file.path.parent)


def _placed(decoded: Decoded, options: Options, log: DiagnosticLog) -> Layer:
    literals = {"sources": decoded.sources, "_stated_clocks": decoded.stated_clocks}
    alignment = solve_clocks(as_streams(DecodedTables(decoded.buffers, literals)), options, log)
    machine_of = alignment.machine_of_source
    literals["machines"] = [asdict(machine) for machine in alignment.machines]
    literals["clocks"] = [vars(p) | {"machine": machine_of[p.source]} for p in alignment.pieces]
    literals["sources"] = [
        row
        | {"machine": machine_of[row["stream"] or row["source"]]}
        | _time_range(row["source"], alignment.pieces)
        | _piece_range(row, decoded.piece_times.get(row["source"]), alignment.pieces)
        for row in decoded.sources
    ]
    return DecodedTables(decoded.buffers, literals, alignment.pieces)


def _time_range(source: str, pieces: Sequence[ClockPiece]) -> dict[str, int | None]:
    times = [
        int(ts)
        for piece in pieces
        if piece.source == source
        for ts in place(np.array([piece.raw_from, piece.raw_to]), [piece])
    ]
    return {"_first_ts": min(times, default=None), "_last_ts": max(times, default=None)}


def _piece_range(
    row: Mapping[str, Any], raw: tuple[int, int] | None, clocks: Sequence[ClockPiece]
) -> dict[str, int]:
    """The first piece of a rotated capture stands for its stream, so keeps that range."""
    own = raw and [piece for piece in clocks if piece.source == row["stream"]]
    if not own:
        return {}
    first, last = place(np.array(raw), own).tolist()
    times = {} if row["stream"] == row["source"] else {"_first_ts": first, "_last_ts": last}
    return times | {"_piece_last_ts": last}


def _selected(
    tables: Layer,
    selection: Selection,
    log: DiagnosticLog,
    options: dict[str, Any],
    paths: Sequence[Path],
) -> LoadedTrace:
    selected = tables if selection == Selection() else SelectedTables(tables, selection)
    return LoadedTrace(selected, log, options, [p.absolute() for p in paths])


def _set_fields(options: Options) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if value}

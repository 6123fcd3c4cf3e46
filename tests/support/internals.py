"""Every private name that tests replace, so that moving one changes a line here and no test.

Most are sizes and limits, which tests lower so that a small input crosses many seams.
"""

from pkgutil import resolve_name

_PLACES = {
    # Inputs
    "archive_members": "tracekit.inputs.archives.MAX_MEMBERS",
    "free_expansion_bytes": "tracekit.inputs.workspace.FREE_EXPANSION_BYTES",
    "advance_progress": "tracekit.pipeline.progress.Progress.advance",
    # Readers
    "pcap_chunk_bytes": "tracekit.formats.binary.chunks.CHUNK_BYTES",
    "tcp_connections": "tracekit.formats.pcap.limits.MAX_CONNECTIONS",
    "pipelined_requests": "tracekit.formats.pcap.limits.MAX_PIPELINED",
    "prepared_statements": "tracekit.formats.pcap.limits.MAX_STATEMENTS",
    "dns_queries": "tracekit.formats.pcap.limits.MAX_OPEN_QUERIES",
    "perf_chunk_bytes": "tracekit.formats.perf.framing.CHUNK_BYTES",
    "perf_window_bytes": "tracekit.formats.perf.ordering.WINDOW_BYTES",
    "perf_block_records": "tracekit.formats.perf.ordering.BLOCK_RECORDS",
    "load_perf_window": "tracekit.formats.perf.ordering.BlockIndex.load",
    "ftrace_window_bytes": "tracekit.formats.ftrace.pages.WINDOW_BYTES",
    "text_batch_characters": "tracekit.formats.binary.text._BATCH_CHARACTERS",
    "xentrace_chunk_bytes": "tracekit.formats.xentrace.first_pass.CHUNK_BYTES",
    "xentrace_chunk_records": "tracekit.formats.xentrace.merging.CHUNK_RECORDS",
    "xentrace_buffer_bytes": "tracekit.formats.xentrace.merging.BUFFER_BYTES",
    "batch_characters": "tracekit.formats.binary.text._BATCH_CHARACTERS",
    "perfetto_chunk_bytes": "tracekit.formats.perfetto.framing._CHUNK_BYTES",
    "json_read_bytes": "tracekit.formats.binary.json_items._READ_BYTES",
    "json_item_bytes": "tracekit.formats.binary.json_items.MAX_ITEM_BYTES",
    # Memory and cores
    "machine_limits": "tracekit.columns.budget.machine_limits",
    "affinity": "tracekit.columns.budget._affinity",
    "chunk_threads": "tracekit.columns.parallel.chunk_threads",
    "spool_has_room": "tracekit.columns.spool._has_room",
    "buffer_batch_rows": "tracekit.store.memory.buffer.BATCH_ROWS",
    "query_bytes": "tracekit.store.sql.database.working_bytes",
    "exchanges_per_part": "tracekit.model.queries.WIDE_BATCH_ROWS",
    "spans_per_part": "tracekit.converters.timeline.spans.WIDE_BATCH_ROWS",
    # Correlation
    "derivations": "tracekit.pipeline.load.derivations",
    "link_captures": "tracekit.correlate.clocks.evidence.causality._link",
    "clocks_per_patch": "tracekit.correlate.clocks.solver.error_bounds._PATCH_CLOCKS",
    "connections_kept": "tracekit.correlate.connections.derive._ALWAYS_KEPT",
    "traffic_window_rows": "tracekit.correlate.traffic.builder.WINDOW_ROWS",
    "read_net_events": "tracekit.correlate.traffic.kernel_path.EventReader.read",
    "wait_round_rows": "tracekit.correlate.waits.derive._BATCH_HOPS",
    "span_partition_bytes": "tracekit.model.queries.working_bytes",
    "partition_spans": "tracekit.model.queries._partitions",
    # Analysis and outputs
    "profile_frames_at_once": "tracekit.analysis.profile.stacks._FRAMES_AT_ONCE",
    "exit_summary_bytes": "tracekit.analysis.profile.hypervisor.working_bytes",
    "chrome_part_rows": "tracekit.converters.chrome.writer._PART_ROWS",
    "flame_boxes": "tracekit.converters.html.flames._MOST_BOXES",
    "narrowest_flame_share": "tracekit.converters.html.flames._NARROWEST_SHARE",
    "chart_points": "tracekit.converters.html.thinning.MOST_POINTS",
    "slowest_points_kept": "tracekit.converters.html.thinning.SLOWEST_KEPT",
    "browser_tab_bytes": "tracekit.viewer.link.TAB_BYTES",
    # The command line
    "batch_version": "tracekit.batch.planning.VERSION",
    "batch_lock_seconds": "tracekit.batch.index._LOCK_PATIENCE_SECONDS",
    "prepare_process": "tracekit.cli.main._prepare_process",
}


def patch(monkeypatch, **values):
    for name, value in values.items():
        monkeypatch.setattr(_PLACES[name], value)


def original(name):
    """Return what a name stands for, to wrap it."""
    return resolve_name(_PLACES[name])

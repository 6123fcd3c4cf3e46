"""Tables that describe the trace itself: its sources, machines, clocks and flaws."""

import pyarrow as pa

from tracekit.model.schema import BOOL, FLOAT, INT32, INT64, ORIGIN, SOURCE, TEXT, Column, Table

SOURCES = Table(
    "sources",
    "a capture",
    (
        *ORIGIN,
        Column("format", TEXT, "The file's format, such as `xentrace`, `perf`, `pcap` or `pcapng`"),
        Column("records", INT64, "How many records or packets it holds"),
        Column(
            "stream",
            TEXT,
            "For a piece of a rotated capture, the first piece. It is the `source` of all their "
            "rows, other than in `packets`, `sightings` and `diagnostics`",
        ),
        Column("_first_ts", INT64, "The time of its first record"),
        Column("_last_ts", INT64, "The time of its last record, or in a first piece its stream's"),
        Column("_piece_last_ts", INT64, "The time of a piece's own last record"),
        Column("_hostname", TEXT, "The host name that the capture or its side files state"),
        Column("_loose", BOOL, "No folder or flag said which machine it is from"),
    ),
)

MACHINES = Table(
    "machines",
    "a kernel or host",
    (
        Column("machine", TEXT, "Its name"),
        Column("host", TEXT, "The machine whose xentrace covers it"),
        Column("domain", INT32, "Its Xen domain id on that host"),
        Column(
            "method",
            TEXT,
            "How the domain is known",
            {
                "flag": "given by `--domain`",
                "xentrace": "it recorded the xentrace, so it is dom0",
                "name": "its name or host name is in `xl list`",
                "containment": "its events fit the times at which only that domain ran",
            },
        ),
    ),
)

DIAGNOSTICS = Table(
    "diagnostics",
    "a kind of loss, damage or guess",
    (
        *ORIGIN,
        Column(
            "severity",
            TEXT,
            "How much it matters",
            {
                "info": "a note on what was assumed, guessed or left out; `--strict` allows it",
                "warning": "something is missing or estimated",
                "error": "a whole file could not be read",
            },
        ),
        Column("code", TEXT, "A stable name for the kind"),
        Column("count", INT64, "How often it happened"),
        Column("message", TEXT, "What happened and what to do"),
    ),
)

CLOCKS = Table(
    "clocks",
    "one linear piece of a clock's placement",
    (
        Column("clock", TEXT, "The clock's name"),
        *ORIGIN,
        Column("raw_from", INT64, "The first raw time of the piece"),
        Column("raw_to", INT64, "Its last raw time. Pieces overlap where a clock was set back"),
        Column("ts_at_from", INT64, "Where `raw_from` lies on the timeline"),
        Column("ns_per_tick", FLOAT, "`ts = ts_at_from + (raw_ts - raw_from) * ns_per_tick`"),
        Column(
            "method",
            TEXT,
            "The evidence that placed it; several kinds are joined by `+`",
            {
                "stated": "what the captures say about their clocks",
                "flag": "given by `--offset`",
                "causality": "packets arrive after they are sent",
                "twins": "packets coincide with their tracepoints",
                "containment": "a domain logs events only while it runs",
                "spans": "a span lies inside its parent, and around its request's packets",
                "threads": "an application's slices begin and end only while their threads run",
                "assumed": "an application's times overlap a monotonic clock's, so are on it",
            },
        ),
        Column(
            "status",
            TEXT,
            "How far to trust it",
            {
                "reference": "this clock defines the timeline",
                "aligned": "placed to within `error_ns`",
                "one_sided": "bounded in one direction only",
                "ambiguous": "more than one placement fits",
                "unaligned": "nothing ties it to the reference",
            },
        ),
        Column("error_ns", INT64, "The bound on its error, relative to the reference"),
        Column("_group", INT32, "Clocks that are tied to each other share it; the reference has 0"),
        Column("_timebase", INT32, "Within a group, clocks that tick as one share it"),
        Column("_errors_to", pa.list_(INT64), "The error relative to each timebase of the group"),
        Column("_is_step", BOOL, "The clock was stepped within this piece"),
        Column("_first_frame", INT64, "After a set-back, the first packet that it is for; else 0"),
    ),
)

STATED_CLOCKS = Table(
    "_stated_clocks",
    "what a capture says about one of its clocks: a `StatedClock` and the range of its times",
    (
        Column("clock", TEXT, "The clock's name"),
        SOURCE,
        Column("raw_first", INT64, "The earliest raw time"),
        Column("raw_last", INT64, "The latest raw time"),
        Column("kind", TEXT, "See `StatedClock` for this column and the rest"),
        Column("ns_per_tick", FLOAT, ""),
        Column("rate_error_ppm", FLOAT, ""),
        Column("wall_minus_raw_ns", INT64, ""),
        Column("wall_error_ns", INT64, ""),
        Column("tsc_ns_per_cycle", FLOAT, ""),
        Column("raw_at_tsc_zero", INT64, ""),
    ),
)

TABLES = (SOURCES, MACHINES, DIAGNOSTICS, CLOCKS, STATED_CLOCKS)

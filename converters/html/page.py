"""Gathering the analyses, and filling the page's templates with them."""

import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tracekit.analysis.latency.summary import Latency, summarise_latency
from tracekit.analysis.overview import start_of, summarise_sources
from tracekit.analysis.profile.accounting import UNATTRIBUTED, build_profile
from tracekit.analysis.profile.hosts import SHOWN_PREFIX
from tracekit.analysis.profile.off_cpu import build_off_cpu_profile, has_switch_stacks
from tracekit.analysis.profile.tally import tally
from tracekit.analysis.requests.endpoints import endpoints
from tracekit.converters.html import plots, thinning
from tracekit.converters.html.colours import COLOURS, WAIT_COLOURS
from tracekit.converters.html.connections import connections_that_matter
from tracekit.converters.html.flames import FlameGraph, flame_graph
from tracekit.converters.html.hotspots import hotspots
from tracekit.converters.html.occupancy import vcpu_occupancy
from tracekit.converters.html.waterfall import waterfall
from tracekit.model.tables import Tables, selected_windows, unselected
from tracekit.model.writing import Output, WriteOptions
from tracekit.text import (
    counted,
    format_bytes,
    format_count,
    format_date,
    format_endpoint,
    format_latency,
    format_ms,
    format_percent,
    printable,
)
from tracekit.version import VERSION

_SLOWEST_LISTED = 8
_LONGEST_TEXT = 1000
# A command in backticks stands apart, as a word does. Any other backtick is a part of a name.
_CODE = re.compile(r"(?<![^\s(])`((?:(?![\s(]`).)+?)`(?![^\s).,;:])")


def write(tables: Tables, output: Output, options: WriteOptions, where: str | None) -> None:
    script = files(__package__).joinpath("templates/flames.js").read_text()
    page = _templates().get_template("page.html.j2")
    text = page.render(
        _contents(tables, output, where, options.off_cpu),
        script=Markup(script),
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    output.write(text.encode())


def _contents(tables: Tables, output: Output, where: str | None, off_cpu: bool) -> dict[str, Any]:
    # An exchange at the edge of a selection stays whole, and times count from the same start.
    whole = unselected(tables)
    origin = start_of(whole)
    sources = summarise_sources(tables)
    latency = summarise_latency(tables, whole, where, _SLOWEST_LISTED)
    profile = build_profile(tables, SHOWN_PREFIX)
    for entry in profile.log:
        output.report(entry.problem, entry.count, **entry.details)
    occupancy = vcpu_occupancy(profile)
    first = next(iter(latency.verdicts), None)
    connections = connections_that_matter(tables, latency.verdicts)
    return {
        "windows": selected_windows(tables),
        "where": where,
        "origin": origin,
        "began": format_date(origin),
        "sources": sources,
        "machines": list(dict.fromkeys(source.machine for source in sources)),
        "latency": latency,
        "has_requests": where is not None or any(map(whole.has_rows, ("packets", "spans"))),
        "waterfall": waterfall(tables, first) if first or where is None else None,
        "connections": connections,
        "connection_facts": {name for row in connections for name, value in row.items() if value},
        "hotspots": None if first else hotspots(profile),
        "round_trips": _round_trips(latency, origin),
        "endpoints": endpoints(tables) if tables.has_rows("spans") else None,
        "profile": profile,
        "occupancy": occupancy,
        "occupancy_plots": occupancy
        and [plots.occupancy_plot(occupancy, origin, is_narrow) for is_narrow in (False, True)],
        "flames": flame_graph(profile),
        "off_cpu_flames": _off_cpu_flames(tables, off_cpu),
        "losses": _losses(tables),
        # Last, as each analysis may add to them.
        "diagnostics": tables.rows("diagnostics")
        + [
            {"severity": note.problem.severity, "source": note.source, "message": note.message}
            for note in profile.log
        ],
    }


def _round_trips(latency: Latency, origin: int) -> dict[str, Any] | None:
    """A lone request has no percentiles and no course over time."""
    if latency.round_trips is None or latency.services[0].answered < 2:
        return None
    service = latency.services[0]
    ts, dur = thinning.points_to_draw(latency.round_trips, service)
    both = [
        plots.round_trip_plot((ts - origin) / 1e9, dur, service, each) for each in (False, True)
    ]
    return {"plots": both, "drawn": len(ts), "slowest_kept": thinning.SLOWEST_KEPT}


def _off_cpu_flames(tables: Tables, is_wanted: bool) -> FlameGraph | None:
    """Unless it was asked for, the graph is drawn only if switches have call chains."""
    if is_wanted or has_switch_stacks(tables):
        return flame_graph(build_off_cpu_profile(tables))
    return None


def _losses(tables: Tables) -> list[dict[str, Any]]:
    """`records` and `dur` are 0 where no gap says how much is missing."""
    batches = tables.batches("losses", ["source", "_cause", "count", "dur"])
    renamed = (batch.rename_columns(["source", "cause", "records", "dur"]) for batch in batches)
    return [
        {"source": source, "cause": cause, "gaps": total["count"]}
        | {name: total[name] for name in ("records", "dur")}
        for (source, cause), total in tally(renamed, ["source", "cause"]).items()
    ]


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "ms": format_ms,
        "latency": format_latency,
        "counted": counted,
        "percent": format_percent,
        "grouped": format_count,
        "bytes": format_bytes,
        "endpoint": format_endpoint,
        "split_at_code": _CODE.split,
        "right": ">{}".format,
    }
    templates.globals |= {
        "version": VERSION,
        "colours": COLOURS,
        "wait_colours": WAIT_COLOURS,
        "unattributed": UNATTRIBUTED,
    }
    return templates


def _shown(value: object) -> object:
    """Every value passes here before it is escaped. None is left blank."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return "" if value is None else value
    text = value if len(value) <= _LONGEST_TEXT else f"{value[:_LONGEST_TEXT]}…"
    return printable(text)

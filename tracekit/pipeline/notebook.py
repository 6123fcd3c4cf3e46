"""What a notebook shows for a `Trace`: its verdicts, sources and warnings, as HTML."""

from collections.abc import Iterable, Sequence
from html import escape

from tracekit.analysis.overview import SourceSummary, summarise_sources
from tracekit.model.diagnostics import warnings_among
from tracekit.pipeline.load import LoadedTrace
from tracekit.text import counted, format_latency, printable

_MOST_SOURCES, _MOST_WARNINGS, _MOST_VERDICTS = 20, 10, 3
_HEADER = ("source", "machine", "format", "records", "lasts", "clock", "error")


def summary_html(trace: LoadedTrace) -> str:
    sources = summarise_sources(trace.tables)
    machines = {source.machine for source in sources}
    verdicts = trace.tables.rows("verdicts")
    warnings = warnings_among(trace.log)
    rows = [_elements("th", _HEADER)]
    rows += [_elements("td", _cells(source)) for source in sources[:_MOST_SOURCES]]
    # Jupyter would otherwise typeset whatever lies between two dollar signs in a name.
    return (
        '<div class="tex2jax_ignore mathjax_ignore"><p><b>tracekit.Trace</b>: '
        f"{counted(len(sources), 'source')} from {counted(len(machines), 'machine')}</p>"
        + _elements("p", (row["message"] for row in verdicts[:_MOST_VERDICTS]))
        + _elements("p", _rest(verdicts, _MOST_VERDICTS, "verdicts"))
        + f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        + _elements("p", _rest(sources, _MOST_SOURCES, "sources"))
        + _elements("p", (f"Warning: {text}" for text in warnings[:_MOST_WARNINGS]))
        + _elements("p", _rest(warnings, _MOST_WARNINGS, "diagnostics"))
        + "</div>"
    )


def _cells(source: SourceSummary) -> list[str]:
    first, last = source.first_ts, source.last_ts
    return [
        source.source,
        source.machine,
        source.format,
        "" if source.records is None else f"{source.records:,}",
        "" if first is None or last is None else format_latency(last - first),
        source.status or "",
        "" if source.error_ns is None else f"±{format_latency(source.error_ns)}",
    ]


def _rest(items: Sequence[object], shown: int, table: str) -> list[str]:
    return [f'And {len(items) - shown:,} more in .table("{table}").'] if items[shown:] else []


def _elements(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{escape(printable(text))}</{tag}>" for text in texts)

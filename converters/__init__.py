"""The output formats. A writer is imported only when it is used, which keeps the start quick."""

from importlib import import_module

from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions


def _converter(name: str, suffixes: tuple[str, ...], writer: str, **given: object) -> Converter:
    """`writer` is `module:function`, inside this package."""
    module, function = writer.split(":")

    def write(tables: Tables, output: Output, options: WriteOptions) -> None:
        getattr(import_module(f".{module}", __name__), function)(tables, output, options, **given)

    return Converter(name, suffixes, write)


def html_report(where: str | None) -> Converter:
    """`where` is an SQL condition that chooses among the exchanges."""
    return _converter("html", (".html",), "html.page:write", where=where)


PERFETTO = _converter("perfetto", (".pftrace", ".perfetto-trace"), "perfetto.writer:write")
CHROME = _converter("chrome", (".json",), "chrome.writer:write")
CONVERTERS = (
    PERFETTO,
    CHROME,
    _converter("otlp", (".otlp", ".otlp.pb"), "otlp.messages:write_protobuf"),
    _converter("otlp-json", (".otlp.json", ".otlp.jsonl"), "otlp.messages:write_json"),
    _converter("folded", (".folded",), "folded:write"),
    _converter("pprof", (".pb",), "pprof.writer:write"),
    html_report(None),
)

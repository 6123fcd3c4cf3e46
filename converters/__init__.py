"""The output formats. A writer is imported only when it is used, which keeps the start quick."""

from importlib import import_module

from tracekit.errors import UsageError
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


def _without_payloads(tables: Tables, output: Output, options: WriteOptions) -> None:
    raise UsageError(
        "a store holds no payloads, so its packets cannot be written as pcapng; "
        "convert its captures instead, with the same flags"
    )


# Given captures, `pipeline/export_packets.py` writes it. Tables alone are not enough.
PCAPNG = Converter("pcapng", (".pcapng",), _without_payloads)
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
    PCAPNG,
)

"""OTLP, OpenTelemetry's format, for the tracing UIs that people already use."""

from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions


def _write_protobuf(tables: Tables, output: Output, options: WriteOptions) -> None:
    from tracekit.converters.otlp.messages import documents

    for document in documents(tables, output):
        output.write(document.SerializeToString())


def _write_json(tables: Tables, output: Output, options: WriteOptions) -> None:
    from tracekit.converters.otlp.messages import documents, json_line

    for document in documents(tables, output):
        output.write(json_line(document))


CONVERTER = Converter("otlp", (".otlp", ".otlp.pb"), _write_protobuf)
JSON_CONVERTER = Converter("otlp-json", (".otlp.json", ".otlp.jsonl"), _write_json)

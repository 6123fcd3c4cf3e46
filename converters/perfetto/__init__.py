"""Perfetto's protobuf trace format."""

from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions


def _write(tables: Tables, output: Output, options: WriteOptions) -> None:
    from tracekit.converters.perfetto.writer import write

    write(tables, output, options)


CONVERTER = Converter("perfetto", (".pftrace", ".perfetto-trace"), _write)

"""The JSON trace format of chrome://tracing."""

from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions


def _write(tables: Tables, output: Output, options: WriteOptions) -> None:
    from tracekit.converters.chrome.writer import write

    write(tables, output, options)


CONVERTER = Converter("chrome", (".json",), _write)

"""A report on one self-contained page."""

from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions


def _write(tables: Tables, output: Output, options: WriteOptions) -> None:
    from tracekit.converters.html.page import Scope, write

    write(tables, output, Scope(tables))


CONVERTER = Converter("html", (".html",), _write)

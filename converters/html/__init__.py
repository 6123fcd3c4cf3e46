"""A report on one self-contained page."""

from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions


def reporting_on(where: str | None) -> Converter:
    """`where` is an SQL condition that chooses among the exchanges."""

    def write(tables: Tables, output: Output, options: WriteOptions) -> None:
        from tracekit.converters.html import page

        page.write(tables, output, where)

    return Converter("html", (".html",), write)


CONVERTER = reporting_on(None)

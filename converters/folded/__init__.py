"""Folded stacks, as flamegraph.pl, inferno and speedscope read them."""

from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions


def _write(tables: Tables, output: Output, options: WriteOptions) -> None:
    from tracekit.converters.folded.writer import write

    write(tables, output)


CONVERTER = Converter("folded", (".folded",), _write)

"""pprof's `profile.proto`, which is usually gzipped."""

from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions


def _write(tables: Tables, output: Output, options: WriteOptions) -> None:
    from tracekit.converters.pprof.writer import write

    write(tables, output)


CONVERTER = Converter("pprof", (".pb",), _write)

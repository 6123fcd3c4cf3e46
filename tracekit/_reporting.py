"""Writing the report of a trace that may be a selection."""

from dataclasses import replace

from tracekit._exporting import Destination
from tracekit._pipeline import LoadedTrace
from tracekit.converters.html import CONVERTER
from tracekit.converters.html.page import Scope, write


def with_scope(destination: Destination, trace: LoadedTrace, where: str | None) -> Destination:
    """Let the report see past the selection, so that an exchange at its edge stays whole."""
    scope = Scope(trace.unselected, trace.selection.windows, where)
    converter = replace(CONVERTER, write=lambda tables, output, _: write(tables, output, scope))
    return replace(destination, converter=converter)

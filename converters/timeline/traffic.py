"""Everything that is drawn by service and connection."""

from collections.abc import Iterator

from tracekit.converters.timeline import connections, exchanges, network
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.services import ServiceRows
from tracekit.converters.timeline.shapes import Shape


def draw(canvas: Canvas) -> Iterator[Shape]:
    """Handshakes come first, so that a connection's requests can follow them in the same lane."""
    services = ServiceRows(canvas)
    yield from connections.draw_handshakes(canvas, services)
    yield from exchanges.draw(canvas, services)
    yield from connections.draw_stalls(canvas, services)
    yield from network.draw(canvas, services)

"""Xen's `xentrace` files: windows of records from each physical CPU's ring."""

from tracekit.model.reading import Capture, Reader, Sink


def _recognises(head: bytes) -> bool:
    from tracekit.formats.xentrace.layouts.framing import SIGNATURE

    return head.startswith(SIGNATURE)


def _read(capture: Capture, sink: Sink) -> None:
    from tracekit.formats.xentrace.reader import read

    read(capture, sink)


READERS: tuple[Reader, ...] = (Reader("xentrace", _recognises, _read),)

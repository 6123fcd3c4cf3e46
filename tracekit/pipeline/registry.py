"""The formats that can be read and written: ours, then those of plug-ins."""

from functools import cache

from tracekit.converters import CONVERTERS
from tracekit.formats import chrome, ftrace, pcap, perf, perf_script, perfetto, spans, xentrace
from tracekit.model.options import KeptEvents
from tracekit.model.reading import Reader
from tracekit.model.writing import Converter, WriteOptions
from tracekit.pipeline.plugins import load_plugins
from tracekit.plugin import Plugin
from tracekit.store.disk.manifest import STORE_FORMAT, STORE_SUFFIX

ENTRY_POINT_GROUP = "tracekit.plugins"

# The first reader that recognises a file gets it.
_READERS = (
    *xentrace.READERS,
    *perf.READERS,
    *pcap.READERS,
    *spans.READERS,
    *ftrace.READERS,
    *perf_script.READERS,
    *chrome.READERS,
    *perfetto.READERS,
)


def readers() -> list[Reader]:
    return [*_READERS, *(reader for plugin in plugins().values() for reader in plugin.readers)]


def converters() -> list[Converter]:
    return [*CONVERTERS, *(each for plugin in plugins().values() for each in plugin.converters)]


def events_written(converter: Converter | None, options: WriteOptions) -> KeptEvents:
    """Say which raw records an output needs. A store, or a plug-in's converter, may need all."""
    if converter is None or converter.format not in {each.format for each in CONVERTERS}:
        return KeptEvents.ALL
    return KeptEvents.UNDRAWN if options.all_events else KeptEvents.NONE


@cache
def plugins() -> dict[str, Plugin]:
    """Map the name and version of each working plug-in to it. The others cost a warning."""
    taken = {STORE_FORMAT, STORE_SUFFIX}
    taken.update(name for each in CONVERTERS for name in (each.format, *each.suffixes))
    return load_plugins(ENTRY_POINT_GROUP, taken)

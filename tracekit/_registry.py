"""The formats that can be read and written."""

from importlib import import_module

from tracekit.model.reading import Reader
from tracekit.model.writing import Converter


def readers() -> list[Reader]:
    return [
        reader
        for name in ("xentrace", "perf", "pcap")
        for reader in getattr(import_module(f"tracekit.formats.{name}"), "READERS", ())
    ]


def converters() -> list[Converter]:
    from importlib.util import find_spec

    names = [f"tracekit.converters.{name}" for name in ("perfetto", "chrome")]
    modules = [import_module(name) for name in names if find_spec(name)]
    return [module.CONVERTER for module in modules if hasattr(module, "CONVERTER")]

"""Read packet captures, kernel traces and spans on one timeline, and say why requests were slow.

    trace = tracekit.load("incident/")
    trace.sql("select source, count(*) from packets group by all")
    trace.write("incident.pftrace")

Only the names in `__all__` are public.
"""

from typing import TYPE_CHECKING

from tracekit.errors import TracekitError
from tracekit.version import VERSION

if TYPE_CHECKING:
    from tracekit.api import Trace, load

__all__ = ["Trace", "TracekitError", "__version__", "load"]
__version__ = VERSION


def __getattr__(name: str) -> object:
    # Deferred, so that `tracekit --help` does not wait for Arrow.
    if name in ("Trace", "load"):
        from tracekit import api

        return getattr(api, name)
    raise AttributeError(f"module 'tracekit' has no attribute {name!r}")

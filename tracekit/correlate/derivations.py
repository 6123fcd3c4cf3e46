"""Which tables are derived, and from what."""

from tracekit.model.options import Options
from tracekit.model.tables import Derivation


def derivations(options: Options) -> list[Derivation]:
    return []

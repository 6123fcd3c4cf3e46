"""One numbering for the text of many batches, each of which has a dictionary of its own."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from tracekit.correlate.journeys.columns import NONE
from tracekit.model.arrays import Array, Mask, codes_and_names


class Names:
    def __init__(self, names: Iterable[str] = ()) -> None:
        self._codes = {name: code for code, name in enumerate(names)}
        self._matches: dict[re.Pattern[str], list[bool]] = {}

    @property
    def all(self) -> list[str]:
        return list(self._codes)

    def codes(self, column: pa.Array) -> Array:
        """Return the int32 code of each row, or `NONE` for null."""
        local, names = codes_and_names(column)
        known = self._codes
        codes = [known.setdefault(name, len(known)) for name in names]
        return np.array([*codes, NONE], np.int32).take(local)

    def matching(self, pattern: re.Pattern[str]) -> Mask:
        """Tell for each code whether its name starts with `pattern`."""
        matches = self._matches.setdefault(pattern, [])
        matches += [bool(pattern.match(name)) for name in self.all[len(matches) :]]
        return np.array(matches, np.bool_)

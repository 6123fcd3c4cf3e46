"""Block I/O, from when a request goes to its device until it completes."""

from collections.abc import Mapping

import numpy as np

from tracekit.columns.rows import Fields, changes, join, take
from tracekit.columns.strings import name_values
from tracekit.formats.linux.hits import MINOR_BITS, Hits
from tracekit.formats.linux.recording import Interpreter, Recording

_ISSUE, _COMPLETE = "block:block_rq_issue", "block:block_rq_complete"
# A flush has no sectors. It is issued at sector 0, and completes at this one.
_NO_SECTOR = -1


class BlockRequests(Interpreter):
    """Fills `_block_requests`. A completion runs in any thread, so only the sector ties the two."""

    tracepoints = (_ISSUE, _COMPLETE)

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._open: list[Fields] = []

    def add(self, window: Mapping[str, Hits]) -> None:
        if _COMPLETE not in self.recording.recorded:
            return
        rows = join([*self._open, *(_edges(hits, name == _ISSUE) for name, hits in window.items())])
        rows = take(rows, np.lexsort((rows["time"], rows["sector"], rows["device"])))
        is_last = np.roll(changes(rows["device"]) | changes(rows["sector"]), -1)
        self._open = [take(rows, rows["is_issue"] & is_last)]
        issues = np.flatnonzero(rows["is_issue"] & ~is_last & ~np.roll(rows["is_issue"], -1))
        issues = issues[np.argsort(rows["time"][issues], kind="stable")]
        if len(issues):
            devices = name_values(rows["device"][issues], _device_name)
            times = {"raw_ts": rows["time"][issues], "_raw_end": rows["time"][issues + 1]}
            self.recording.sink.emit("_block_requests", {**times, "device": devices})


def _edges(hits: Hits, is_issue: bool) -> Fields:
    is_flush = is_issue & (hits.integers("nr_sector") == 0)
    return {
        "time": hits.rows["time"],
        "device": hits.integers("dev"),
        "sector": np.where(is_flush, _NO_SECTOR, hits.integers("sector")),
        "is_issue": np.full(len(hits), is_issue),
    }


def _device_name(device: int) -> str:
    return "{}:{}".format(*divmod(device, 1 << MINOR_BITS))

"""A first, light pass over the packets: which taps there are, and what each file holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, codes_and_names, to_numpy
from tracekit.columns.rows import NEVER, NONE
from tracekit.correlate.traffic.places import Source, Tap, placed_sources
from tracekit.model.tables import Tables

# The first version of Linux's header for `any` is this long, and names no interface.
_UNDIVIDED_LINK_BYTES = 16

TapName = tuple[str, str | None]


@dataclass(frozen=True)
class Survey:
    """A pcap among `sources` runs from its first packet to its last, and saw those `protocols`."""

    sources: list[Source]
    taps: list[Tap]
    protocols: list[set[str]]


def survey(tables: Tables) -> Survey:
    sources = placed_sources(tables)
    found = Survey(sources, [], [set() for _ in sources])
    columns = ["ts", "interface", "direction", "protocol", "_link_len"]
    for code, source in enumerate(sources):
        undivided: dict[TapName, bool] = {}
        first, last = NEVER, -NEVER
        for batch in tables.batches("packets", columns, source.name):
            first = min(first, int(to_numpy(batch["ts"], NEVER).min()))
            last = max(last, int(to_numpy(batch["ts"], -NEVER).max()))
            found.protocols[code].update(_used_names(batch["protocol"]))
            for name in tap_names(batch)[1].values():
                undivided[name] = undivided.get(name) or (name[1] is not None and _is_cooked(batch))
        found.taps.extend(Tap(code, *name, flag) for name, flag in undivided.items())
        if first <= last:
            sources[code] = replace(source, first_ts=first, last_ts=last)
    return found


def _is_cooked(batch: pa.RecordBatch) -> bool:
    return bool((to_numpy(batch["_link_len"]) == _UNDIVIDED_LINK_BYTES).any())


def tap_names(batch: pa.RecordBatch) -> tuple[Array, dict[int, TapName]]:
    """Return a small code for each packet's interface and direction, and what the codes mean.

    The code is `NONE` where the file's description of the interface is lost.
    """
    codes, interfaces = codes_and_names(batch["interface"])
    directions: list[str | None] = [None]
    if batch["direction"].null_count < len(batch):
        ways, named = codes_and_names(batch["direction"])
        directions += named
        codes = np.maximum(codes * len(directions) + ways + 1, NONE)
    names = [(interface, direction) for interface in interfaces for direction in directions]
    return codes, {code: names[code] for code in used_codes(codes, len(names)).tolist()}


def used_codes(codes: Array, count: int) -> Int64s:
    """List which of `count` codes occur. A negative one is null."""
    if count == 1 and codes[0] == 0:
        return np.zeros(1, np.int64)
    return np.flatnonzero(np.bincount(codes + 1)[1:])


def _used_names(column: pa.Array) -> Iterator[str]:
    codes, names = codes_and_names(column)
    return (names[code] for code in used_codes(codes, len(names)).tolist())

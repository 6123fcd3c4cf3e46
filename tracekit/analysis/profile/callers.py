"""The callers of a function, as a tree that grows from it towards the processes."""

from collections.abc import Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.measures import Measure
from tracekit.analysis.profile.paths import CallPaths
from tracekit.columns.arrow import Array, Int64s, to_numpy
from tracekit.columns.groups import rows_by_key
from tracekit.errors import UsageError

# As in `perf report`, a caller under this share of the function's cost is left out.
_LEAST_SHARE = 0.005
CALLERS = pa.schema(
    [
        ("depth", pa.int32()),
        *((name, pa.string()) for name in ("module", "symbol")),
        *((name, pa.int64()) for name in ("samples", "amount")),
    ]
)


def callers(profile: Profile, measure: Measure, pattern: str) -> pa.Table:
    """List the functions that `pattern` names, each followed by its callers, the costliest first.

    A row's `amount` is of the samples that came that way. Recursion counts from the outermost call.
    """
    found = CallPaths(profile, measure.sites(profile))
    frames = found.frames.to_pylist()
    names = [frame["name"] for frame in frames[: len(profile.functions)]]
    is_wanted = np.zeros(len(frames), np.bool_)
    is_wanted[: len(names)] = [name == pattern or fnmatchcase(name, pattern) for name in names]
    parts = [part for _, part in found.parts()]
    paths = pa.concat_arrays(parts) if parts else pa.array([], pa.list_(pa.int32()))
    steps, bounds = to_numpy(paths.values), to_numpy(paths.offsets)
    calls = np.flatnonzero(is_wanted[steps])
    chosen, outermost = np.unique(np.searchsorted(bounds, calls, "right") - 1, return_index=True)
    if not len(chosen):
        advice = "".join(
            f"; did you mean {close}?" for close in get_close_matches(pattern, names, 1)
        )
        raise UsageError(f"no stack with any {measure.name} holds {pattern}{advice}")
    amounts, samples = (found.totals(column)[chosen] for column in (measure.column, "samples"))
    # A path's first two steps are its machine and its process.
    calls, roots, least = calls[outermost], bounds[chosen] + 2, amounts.sum() * _LEAST_SHARE

    def branches(rows: Int64s, depth: int) -> Iterator[tuple[int, Array, int]]:
        """Divide some paths by the frame at a depth above the function, the costliest last."""
        rows = rows[calls[rows] - depth >= roots[rows]]
        groups = [(frame, rows[own]) for frame, own in rows_by_key(steps[calls[rows] - depth])]
        for frame, own in sorted(groups, key=lambda group: amounts[group[1]].sum()):
            if amounts[own].sum() >= least:
                yield frame, own, depth

    listed: list[dict[str, Any]] = []
    pending = list(branches(np.arange(len(chosen)), 0))
    while pending:
        frame, rows, depth = pending.pop()
        sums = {"samples": samples[rows].sum(), "amount": amounts[rows].sum()}
        place = {"module": frames[frame]["module"], "symbol": frames[frame]["name"]}
        listed.append({"depth": depth} | place | sums)
        pending += branches(rows, depth + 1)
    return pa.Table.from_pylist(listed, CALLERS)

"""A profile as distinct call paths, which is what flame graphs are drawn from."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.accounting import Profile
from tracekit.columns.arrow import Int64s, codes_and_names, contiguous, is_in, to_numpy
from tracekit.columns.groups import distinct_rows

UNKNOWN = "[unknown]"


class CallPaths:
    """Merges some of a profile's sites by machine, process and the functions on their stack.

    `frames` has a `name` for each function, machine and process, and a function's `module`.
    """

    def __init__(self, profile: Profile, sites: pa.Table) -> None:
        self._sites, self._stacks = sites, profile.stacks
        functions = profile.functions
        machines, machine_names = codes_and_names(sites["machine"])
        processes, process_names = codes_and_names(sites["process"])
        roots = pa.array([*machine_names, UNKNOWN, *process_names], pa.string())
        names = pa.concat_arrays([_names_of(functions), roots])
        modules = pa.concat_arrays(
            [contiguous(functions["module"]), pa.nulls(len(roots), "string")]
        )
        self.frames = pa.table({"name": names, "module": modules})

        stacks, sampled = to_numpy(sites["stack"]), to_numpy(sites["function"])
        leaves = self._stacks.innermost(np.ones(len(functions), np.bool_))[stacks]
        steps = {
            "machine": machines + len(functions),
            "process": processes + len(functions) + len(machine_names) + 1,
            "stack": stacks,
            # The sampled function ends a path whose recorded stack does not end in it.
            "last": np.where(sampled == leaves, -1, sampled),
        }
        self._path_of_site, firsts = distinct_rows(pa.table(steps))
        self._steps = {name: values[firsts] for name, values in steps.items()}

    def totals(self, column: str, label: str | None = None) -> Int64s:
        """Sum a column of the sites for each path: over one event, or else over all."""
        amounts = to_numpy(self._sites[column], 0)
        if label is not None:
            amounts = amounts * is_in(self._sites["label"], label)
        totals = np.zeros(len(self._steps["stack"]), np.int64)
        np.add.at(totals, self._path_of_site, amounts)
        return totals

    def parts(self) -> Iterator[tuple[slice, pa.ListArray]]:
        """Yield some of the paths at a time, each as its rows in `frames`, from the root."""
        for frames in self._stacks.frames_of(self._steps["stack"]):
            steps = {name: values[frames.part] for name, values in self._steps.items()}
            depths, has_last = self._stacks.lengths[steps["stack"]], steps["last"] >= 0
            bounds = np.concatenate([[0], np.cumsum(2 + depths + has_last)])
            starts, rows = bounds[:-1], np.empty(bounds[-1], np.int32)
            rows[starts], rows[starts + 1] = steps["machine"], steps["process"]
            rows[(starts + 1 + depths)[frames.owners] - frames.depths] = frames.functions
            rows[bounds[1:][has_last] - 1] = steps["last"][has_last]
            yield frames.part, pa.ListArray.from_arrays(bounds.astype(np.int32), rows)


def _names_of(functions: pa.Table) -> pa.Array:
    """Unresolved code is named after its module."""
    files = pc.utf8_trim(pc.replace_substring_regex(functions["module"], r"(?s)^.*/", ""), "[]")
    bracketed = pc.binary_join_element_wise("[", files, "]", "")
    return contiguous(pc.coalesce(functions["symbol"], bracketed, UNKNOWN))

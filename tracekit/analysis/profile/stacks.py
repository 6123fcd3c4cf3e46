"""The call stacks of a trace as numbered functions, at four bytes for each frame."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, to_numpy
from tracekit.columns.groups import distinct_rows, hashed
from tracekit.columns.rows import ranges
from tracekit.model.tables import Tables

FUNCTION = ("module", "symbol")

# A part's working arrays then take some 20 MB.
_FRAMES_AT_ONCE = 1 << 19


class Functions:
    """Numbers each combination of module and symbol, from 0."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str | None, str | None], int] = {}

    def number(self, batch: pa.RecordBatch) -> Array:
        in_batch, firsts = distinct_rows(batch.select(FUNCTION))
        names = (_texts(batch[name].take(firsts)) for name in FUNCTION)
        known = self._numbers
        found = [known.setdefault(function, len(known)) for function in zip(*names, strict=True)]
        return np.array(found, np.int32)[in_batch]

    def table(self) -> pa.Table:
        columns = ([function[index] for function in self._numbers] for index in range(2))
        return pa.table([pa.array(column, pa.string()) for column in columns], FUNCTION)


def _texts(column: pa.Array) -> Array:
    """Return Python strings, several times as fast as `to_pylist` does."""
    texts: Array = column.cast(pa.string()).to_numpy(zero_copy_only=False)
    return texts


@dataclass(frozen=True)
class Frames:
    """The frames of some stacks, end to end and each from its leaf."""

    # Which of the stacks that were asked for these are.
    part: slice
    # For each frame: its stack, counted from the start of `part`; its depth; and its function.
    owners: Int64s
    depths: Int64s
    functions: Array


@dataclass(frozen=True)
class CallStacks:
    """All stacks, end to end. `starts` and `lengths` are by id, and id -1 is the empty stack."""

    starts: Int64s
    lengths: Int64s
    functions: Array

    def frames_of(self, stacks: Array) -> Iterator[Frames]:
        """Yield the frames of `stacks`, in parts of a bounded size."""
        lengths = self.lengths[stacks]
        parts = np.cumsum(lengths + 1) // _FRAMES_AT_ONCE
        bounds = np.flatnonzero(np.diff(parts, prepend=-1, append=-1)).tolist()
        for part in map(slice, bounds, bounds[1:]):
            starts = self.starts[stacks[part]]
            places, owners = ranges(starts, lengths[part])
            yield Frames(part, owners, places - starts[owners], self.functions[places])

    def innermost(self, wanted: Array) -> Array:
        """Return each stack's first function that is `wanted`, or -1."""
        found = np.full(len(self.starts), -1, np.int32)
        for frames in self.frames_of(np.arange(len(found))):
            rows = np.flatnonzero(wanted[frames.functions])
            rows = rows[np.diff(frames.owners[rows], prepend=-1) != 0]
            found[frames.part][frames.owners[rows]] = frames.functions[rows]
        return found

    def without_leading(self, unwanted: Array) -> "CallStacks":
        """Cut from each stack's leaf the functions that are `unwanted`, up to the first other."""
        cut = self.lengths.copy()
        for frames in self.frames_of(np.arange(len(cut))):
            kept = ~unwanted[frames.functions]
            np.minimum.at(cut[frames.part], frames.owners[kept], frames.depths[kept])
        return CallStacks(self.starts + cut, self.lengths - cut, self.functions)

    def canonical(self) -> Int64s:
        """Return for each stack the first that has the same functions, whatever their offsets."""
        hashes = np.zeros(len(self.starts), np.uint64)
        for frames in self.frames_of(np.arange(len(hashes))):
            np.add.at(hashes[frames.part], frames.owners, hashed(frames.depths, frames.functions))
        numbering, firsts = distinct_rows(pa.table({"hash": hashes}))
        return firsts[numbering]


def read_stacks(tables: Tables, functions: Functions) -> CallStacks:
    last_ids = (int(to_numpy(batch[0]).max()) for batch in tables.batches("stacks", ["stack"]))
    lengths = np.zeros(max(last_ids, default=-1) + 2, np.int64)
    for batch in tables.batches("stacks", ["stack"]):
        np.add.at(lengths, to_numpy(batch[0]), 1)
    stacks = CallStacks(np.cumsum(lengths) - lengths, lengths, np.zeros(lengths.sum(), np.int32))
    for batch in tables.batches("stacks", ["stack", "depth", *FUNCTION]):
        places = stacks.starts[to_numpy(batch["stack"])] + to_numpy(batch["depth"])
        stacks.functions[places] = functions.number(batch)
    return stacks

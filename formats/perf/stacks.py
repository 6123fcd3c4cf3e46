"""From call chains to numbered stacks of named frames."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct, rows_by_key
from tracekit.columns.rows import Fields, lookup, marked, spread, take
from tracekit.columns.strings import Names
from tracekit.formats.binary.interning import Interner, first_rows, intern_rows
from tracekit.formats.perf import constants, layouts, limits
from tracekit.formats.perf.address_spaces import AddressSpaces, module_name
from tracekit.formats.perf.framing import Chunk
from tracekit.formats.perf.samples import ENTRY_SIZE, DeferredChains, Samples
from tracekit.formats.symbols.resolver import Module
from tracekit.model.reading import Sink

Resolve = Callable[[Module, Array], pa.DictionaryArray]


@dataclass(frozen=True)
class Sites:
    """The distinct combinations of instruction, call chain and address space in a window."""

    of_sample: Array
    # These three describe each site. Its instruction is an index into the frames.
    instructions: Array
    depths: Int64s
    has_user_callers: Mask
    # The frames of every site's stack, end to end.
    stack_frames: Array
    frame_modules: Array
    frame_offsets: Array
    # How many samples name a deferred chain that the file lacks.
    missing_user_chains: int


def find_sites(samples: Samples, spaces: AddressSpaces, deferred: DeferredChains) -> Sites:
    """Do the part of the work that needs no state, and so can run on any thread."""
    rows = samples.rows
    is_deferred, user_chains = _deferred_parts(samples, deferred)
    lengths = np.minimum(rows["chain_length"] - 2 * is_deferred, limits.MAX_STACK_DEPTH)
    chained = np.flatnonzero(lengths)
    chains = np.full(len(samples), -1, np.int32)
    chains[chained] = Interner().intern(
        samples.chunk.data, rows["chain_at"][chained], lengths[chained] * ENTRY_SIZE
    )
    keys = {
        "address": rows["ip"],
        "chain": chains,
        "process": spaces.process_versions(rows["pid"], rows["sort_time"]),
        "kernel": spaces.kernel_versions(rows["sort_time"]),
        "mode": rows["mode"].astype(np.int32),
    }
    if is_deferred.any():
        keys["user_chain"] = user_chains
    of_sample, first = distinct(*keys.values())
    sites = take(keys, first)
    owners, addresses, modes = _callers(
        samples.chunk, sites, rows["chain_at"][first], lengths[first]
    )
    if is_deferred.any():
        more_owners, more = deferred.entries(sites["user_chain"], samples.chunk)
        order = np.argsort(owners := np.append(owners, more_owners), kind="stable")
        owners, addresses = owners[order], np.append(addresses, more)[order]
        modes = np.append(modes, np.full(len(more), constants.Mode.USER))[order]

    every_owner = np.concatenate([np.arange(len(first)), owners])
    modules, offsets = spaces.locate(
        np.concatenate([sites["address"], addresses]),
        np.concatenate([sites["mode"], modes]),
        sites["process"][every_owner],
        sites["kernel"][every_owner],
    )
    frames, first_frames = distinct(offsets, modules)
    instructions, callers = frames[: len(first)], frames[len(first) :]
    # The instruction is the whole stack of a sample with no chain.
    depths = np.bincount(owners, minlength=len(first))
    bare = depths == 0
    stack_frames = np.insert(callers, np.cumsum(depths)[bare], instructions[bare])
    in_user = np.bincount(owners[modes == constants.Mode.USER], minlength=len(first)) > 0
    return Sites(
        of_sample,
        instructions,
        depths + bare,
        in_user,
        stack_frames,
        modules[first_frames],
        offsets[first_frames],
        int(np.count_nonzero(is_deferred & (user_chains < 0))),
    )


def _deferred_parts(samples: Samples, deferred: DeferredChains) -> tuple[Mask, Array]:
    """Tell which chains end with a cookie, and return the user chain that it names, or -1."""
    lengths = samples.rows["chain_length"]
    rows = np.flatnonzero(lengths >= 2)
    last = samples.rows["chain_at"][rows] + (lengths[rows] - 1) * ENTRY_SIZE
    markers = samples.chunk.read(layouts.CALLCHAIN_ENTRY, last - ENTRY_SIZE)["address"]
    rows, last = (column[markers == constants.USER_DEFERRED] for column in (rows, last))
    cookies = samples.chunk.read(layouts.CALLCHAIN_ENTRY, last)["address"]
    chains = np.full(len(samples), -1, np.int32)
    chains[rows] = deferred.named_by(cookies.view(np.int64))
    return marked(len(samples), rows), chains


def _callers(chunk: Chunk, sites: Fields, starts: Int64s, lengths: Int64s) -> tuple[Array, ...]:
    """Return the site, address and mode of every entry that is not a context marker."""
    entries = chunk.read(layouts.CALLCHAIN_ENTRY, spread(starts, lengths, ENTRY_SIZE))["address"]
    owners = np.repeat(np.arange(len(starts)), lengths)
    is_marker = entries >= constants.FIRST_CONTEXT_MARKER
    # A marker sets the mode of what follows. Before any, the sample's own mode holds.
    setters = np.flatnonzero(is_marker | (np.diff(owners, prepend=-1) != 0))
    modes = np.where(is_marker[setters], 0, sites["mode"][owners[setters]])
    for marker, mode in constants.CONTEXT_MARKERS.items():
        modes[entries[setters] == marker] = mode
    modes = np.repeat(modes, np.diff(setters, append=len(entries)))
    return owners[~is_marker], entries[~is_marker], modes[~is_marker]


class Stacks:
    """Numbers the distinct frames and stacks of a capture, and emits each stack once."""

    def __init__(self, spaces: AddressSpaces, resolve: Resolve, sink: Sink) -> None:
        self._spaces, self._resolve, self._sink = spaces, resolve, sink
        self._frames, self._stacks = Interner(), Interner()
        self._texts = Names()
        self._paths = self._texts.codes(map(module_name, spaces.modules))
        self._build_ids = self._texts.codes(module.build_id for module in spaces.modules)
        self._frame_symbols = np.zeros(0, np.int32)
        self._first_id = 0

    def add(self, sites: Sites) -> Fields:
        """Return each site's `stack`, and its `module` and `symbol` as codes for `column`."""
        frames = self._number_frames(sites.frame_modules, sites.frame_offsets)
        described = {
            "module": lookup(self._paths, sites.frame_modules),
            "symbol": self._frame_symbols[frames],
            "_build_id": lookup(self._build_ids, sites.frame_modules),
        }
        keys, known = frames[sites.stack_frames], len(self._stacks)
        starts = np.cumsum(sites.depths) - sites.depths
        stacks = self._stacks.intern(
            keys.view(np.uint8), starts * keys.itemsize, sites.depths * keys.itemsize
        ).astype(np.int64)
        new = first_rows(stacks, known)
        if len(new):
            self._first_id = self._sink.reserve_stacks(len(new)) - known
            depths = sites.depths[new]
            listed = sites.stack_frames[spread(starts[new], depths)]
            columns = {name: self.column(codes[listed]) for name, codes in described.items()}
            columns["stack"] = np.repeat(stacks[new] + self._first_id, depths)
            columns["depth"] = spread(np.zeros_like(depths), depths)
            self._sink.emit("stacks", columns | {"offset": sites.frame_offsets[listed]})
        return take(described, sites.instructions) | {"stack": stacks + self._first_id}

    def column(self, codes: Array, rows: Array | None = None) -> pa.DictionaryArray:
        return self._texts.column(codes, rows)

    def kernel_symbols(self, addresses: Array, times: Int64s) -> pa.DictionaryArray:
        """Name kernel addresses that a tracepoint logged."""
        versions = self._spaces.kernel_versions(times)
        modes = np.full(len(times), constants.Mode.KERNEL)
        frames = self._number_frames(*self._spaces.locate(addresses, modes, versions, versions))
        return self.column(self._frame_symbols[frames])

    def _number_frames(self, modules: Array, offsets: Array) -> Array:
        """Return the frames' numbers, having named those that are new."""
        frames = intern_rows(self._frames, offsets, modules)
        new = first_rows(frames, len(self._frame_symbols))
        if len(new):
            modules, offsets = modules[new], offsets[new]
            symbols = np.full(len(new), -1, np.int32)
            # The resolver needs the kernel before the kernel's modules.
            known = [(module, rows) for module, rows in rows_by_key(modules) if module >= 0]
            listed = self._spaces.modules
            for module, rows in sorted(known, key=lambda each: listed[each[0]].kind != "kernel"):
                symbols[rows] = self._texts.encode(self._resolve(listed[module], offsets[rows]))
            self._frame_symbols = np.concatenate([self._frame_symbols, symbols])
        return frames

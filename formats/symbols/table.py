"""Symbols in address order. Ends and aliases follow perf's rules, so that profiles agree."""

import re
from collections.abc import Callable

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.binary.interning import decode_name

PAGE_BYTES = 4096

# Given uint64 addresses, returns an array of objects: a name for each, or None.
Namer = Callable[[Array], Array]


def no_names(addresses: Array) -> Array:
    return np.full(len(addresses), None, object)


def moved(namer: Namer, shift: int) -> Namer:
    """Name code that was loaded `shift` bytes above where `namer` has it."""
    return lambda addresses: namer(addresses - np.uint64(shift % 2**64))


def string_at(strings: bytes | bytearray, start: int) -> str:
    end = strings.find(0, start)
    return decode_name(bytes(strings[start : end if end >= 0 else None]))


def implied_ends(starts: Array, owners: Array | None = None) -> Array:
    """End each of the sorted `starts` at the next, which leaves all aliases but the last empty.

    The last symbol, and the last of each owner, ends with the page after its own.
    """
    ends: Array = (starts + np.uint64(2 * PAGE_BYTES - 1)) & ~np.uint64(PAGE_BYTES - 1)
    followed = True if owners is None else (owners[:-1] == owners[1:]) | (starts[1:] < ends[:-1])
    np.copyto(ends[:-1], starts[1:], where=followed)
    return ends


class SymbolTable:
    """Columns sorted by `starts`. `names` are offsets of zero-terminated text in `strings`.

    Among aliases a higher rank wins. A name is decoded only when an address needs it.
    """

    def __init__(
        self, starts: Array, ends: Array, ranks: Array, names: Int64s, strings: bytes | bytearray
    ) -> None:
        self.starts = starts
        self._ends = ends
        self._ranks = ranks
        self._names = names
        self._strings = strings
        self._furthest_end = np.maximum.accumulate(ends)
        self._decoded: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.starts)

    def address_of(self, name: str) -> int | None:
        text = np.frombuffer(self._strings, np.uint8)
        rows = np.arange(len(self))
        for position, byte in enumerate(name.encode(errors="replace") + b"\0"):
            rows = rows[text.take(self._names[rows] + position, mode="clip") == byte]
        return int(self.starts[rows[0]]) if len(rows) else None

    def names_at(self, addresses: Array) -> Array:
        """Name each address after the nearest symbol before it, or else one around that."""
        names = no_names(addresses)
        nearest = np.searchsorted(self.starts, addresses, "right") - 1
        outermost = np.searchsorted(self._furthest_end, addresses, "right")
        covered = outermost <= nearest
        for rows in (outermost, nearest):
            used, which = np.unique(rows[covered], return_inverse=True)
            best = self._best_aliases(used)
            inside = addresses[covered] < self._ends[best][which]
            found = np.array([self._name(row) for row in best.tolist()], object)
            names[np.flatnonzero(covered)[inside]] = found[which[inside]]
        return names

    def _best_aliases(self, rows: Int64s) -> Int64s:
        firsts = np.searchsorted(self.starts, self.starts[rows], "left")
        stops = np.searchsorted(self.starts, self.starts[rows], "right")
        for at in np.flatnonzero(stops - firsts > 1):
            aliases = np.arange(firsts[at], stops[at])
            sized = aliases[self._ends[aliases] > self.starts[aliases]]
            firsts[at] = max(sized.tolist(), key=self._merit, default=firsts[at])
        return firsts

    def _merit(self, row: int) -> tuple[int, int, int, bool]:
        name = self._name(row)
        underscores = len(name) - len(name.lstrip("_"))
        is_syscall_alias = name.startswith(("SyS", "compat_SyS"))
        return int(self._ranks[row]), -underscores, len(name), not is_syscall_alias

    def _name(self, row: int) -> str:
        if row not in self._decoded:
            self._decoded[row] = demangled(string_at(self._strings, int(self._names[row])))
        return self._decoded[row]


# The GNU demangler keeps the ABI's four abbreviations, except in their own constructors and
# destructors. The space that parts two closing brackets goes with the bracket before it.
_ABBREVIATED = re.compile(
    r"std::basic_(?:(string)<char, std::char_traits<char>, std::allocator<char> >"
    r"|(istream|ostream|iostream)<char, std::char_traits<char> >)(?!::~?basic_)(?: (?=>))?"
)


def demangled(name: str) -> str:
    """Spell a C++ or Rust symbol as perf does: with its scope, without parameters or hashes."""
    if not name.startswith(("_Z", "_R")):
        return name
    import demangle

    try:
        parts = demangle.signature(name, style="gnu")
    except demangle.DemanglingError:
        return name
    # Thunks and the like are named after a whole declaration, parameters included.
    text = parts.demangled if parts.special else parts.qualified_name
    return _ABBREVIATED.sub(lambda match: f"std::{match[1] or match[2]}", text)

"""The lines that follow a sample's own: the frames of its call chain, and their source lines."""

import re
from array import array
from enum import IntEnum

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, labels, null_if_negative, nullable, to_numpy
from tracekit.columns.rows import Fields, changes, join, ranges, take
from tracekit.columns.strings import Names
from tracekit.formats.binary.interning import Interner, first_rows
from tracekit.formats.symbols.module import GUEST_KERNEL, HYPERVISOR, KERNEL, XEN_CODE, bracketed
from tracekit.model.reading import Columns, Sink

_FRAME = re.compile(r"\s*([0-9a-f]{1,16})(?:\s+(.*))?")
# A module may hold parentheses, as in `(/tmp/app (deleted))`. Fields such as registers follow it.
_MODULE = r"\(([^()]*(?:\([^()]*\)[^()]*)?)\)"
_MODULE_AFTER_OFFSET = re.compile(rf"(?:(?<=\[unknown\])|\+0x[0-9a-f]+) {_MODULE}(?: |$)")
_MODULE_AT_END = re.compile(rf"(?:^| ){_MODULE}$")
_OFFSET = re.compile(r"\+0x([0-9a-f]{1,16})$")
# `main.c:12`, or where there is no line, `libc.so.6[27249]`.
_SOURCE = re.compile(r"\s*(?:(.*):(\d{1,9})|\S.*\[[0-9a-f]+\])( \(inlined\))?")
# A comment, a line of `-F +srccode`, or what `--show-round-events` or a namespace record adds.
_REMARK = re.compile(r"\s*(?:#|\|\d|PERF_RECORD_|\[?\d+/\w+: )")
_KERNEL_FILE = re.compile(r"(?:^|/)vmlinux[^/]*$|^/proc/kcore$|^\[kernel\.")
_UNKNOWN = ("[unknown]", "", "??")
_MODES = ("kernel", "user", "hypervisor", "guest_kernel")
# In a call chain, some versions of perf print a program's file offsets in place of its addresses.
# No file is this large.
_LEAST_CERTAIN_ADDRESS = 1 << 32


class Kind(IntEnum):
    FRAME = 0
    SOURCE = 1
    BLANK = 2
    REMARK = 3
    OTHER = 4


class Stacks:
    """Numbers the distinct lines and stacks of a capture, and emits each stack once."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._texts, self._stacks = Names(), Interner()
        self._codes: dict[str, int] = {}
        # What each distinct line says. Text is a code in `_texts`, and -1 is unknown.
        self._lines = {name: array("Q") for name in ("address", "offset")} | {
            name: array("i")
            for name in ("kind", "module", "symbol", "mode", "inlined", "file", "line")
        }
        # The one frame of a sample that was printed without any.
        self.no_frame = self._add_line(Kind.FRAME)
        self._sampled: list[Fields] = []
        self._first_id = 0

    def code(self, lines: pa.Array) -> Array:
        """Number some lines, parsing those that are new."""
        coded = lines.dictionary_encode()
        distinct = coded.dictionary.to_pylist()
        for line in distinct:
            if line not in self._codes:
                self._codes[line] = self._parse(line.rstrip())
        return np.array([self._codes[line] for line in distinct], np.int32)[to_numpy(coded.indices)]

    def kinds(self, codes: Array) -> Array:
        return self._column("kind", codes)

    def add(self, codes: Array, counts: Int64s) -> Array:
        """Number the stacks whose lines lie end to end in `codes`. Each starts with a frame."""
        starts, known = np.cumsum(counts) - counts, len(self._stacks)
        size = codes.itemsize
        stacks = self._stacks.intern(codes.view(np.uint8), starts * size, counts * size)
        if len(new := first_rows(stacks, known)):
            self._first_id = self._sink.reserve_stacks(len(new)) - known
            rows, owners = ranges(starts[new], counts[new])
            self._emit(codes[rows], owners + known + self._first_id)
        return stacks

    def describe(self, stacks: Array, is_chain: Array) -> Columns:
        """Give the columns of `samples` that follow from their stacks."""
        self._sampled = [join(self._sampled)]
        frames = take(self._sampled[0], stacks)
        is_address = ~is_chain | (frames["address"] >= _LEAST_CERTAIN_ADDRESS)
        is_address |= frames["mode"] != _MODES.index("user")
        return {
            "ip": nullable(frames["address"], is_address & (frames["mode"] >= 0)),
            "mode": labels(frames["mode"], _MODES),
            "module": self._texts.column(frames["module"]),
            "symbol": self._texts.column(frames["symbol"]),
            "stack": stacks.astype(np.int64) + self._first_id,
        }

    def _emit(self, codes: Array, stacks: Int64s) -> None:
        lines = {name: self._column(name, codes) for name in self._lines}
        rows = np.flatnonzero(lines["kind"] == Kind.FRAME)
        frames, stacks = take(lines, rows), stacks[rows]
        following = take(lines, np.minimum(rows + 1, len(codes) - 1))
        has_source = following["kind"] == Kind.SOURCE
        for name in ("file", "line"):
            frames[name] = np.where(has_source, following[name], -1)
        is_inlined = (frames["inlined"] > 0) | (has_source & (following["inlined"] > 0))

        # An inlined frame is printed with no module. The function that holds its code comes last
        # among the frames of the same address.
        is_leaf = changes(stacks)
        is_holder = np.roll(is_leaf | changes(frames["address"]), -1) | ~is_inlined
        holders = np.flatnonzero(is_holder)[np.cumsum(is_holder) - is_holder]
        frames["module"] = frames["module"][holders]
        names = ("address", "mode", "module", "symbol")
        self._sampled.append({name: frames[name][holders[is_leaf]] for name in names})
        columns = {name: self._texts.column(frames[name]) for name in ("module", "symbol")}
        columns |= {
            "stack": stacks,
            "depth": np.arange(len(rows)) - np.flatnonzero(is_leaf)[np.cumsum(is_leaf) - 1],
            "offset": nullable(frames["offset"][holders], frames["mode"] >= 0),
            "_file": self._texts.column(frames["file"]),
            "_line": null_if_negative(frames["line"]),
        }
        self._sink.emit("stacks", columns)

    def _column(self, name: str, codes: Array) -> Array:
        values = self._lines[name]
        return np.frombuffer(values, values.typecode).take(codes)

    def _parse(self, line: str) -> int:
        if frame := _FRAME.fullmatch(line):
            return self._add_frame(int(frame[1], 16), frame[2] or "")
        if not line or _REMARK.match(line):
            return self._add_line(Kind.REMARK if line else Kind.BLANK)
        if source := _SOURCE.fullmatch(line):
            number = int(source[2] or 0)
            file = self._text(source[1]) if number else -1
            return self._add_line(
                Kind.SOURCE, file=file, line=number or -1, inlined=bool(source[3])
            )
        return self._add_line(Kind.OTHER)

    def _add_frame(self, address: int, names: str) -> int:
        found = _MODULE_AFTER_OFFSET.search(names) or _MODULE_AT_END.search(names)
        symbol, path = (names[: found.start()], found[1]) if found else (names, "")
        # `-F +dsoff` adds the offset in the file.
        offset = _OFFSET.search(path)
        module, mode = _module_and_mode("" if path == "inlined" else _OFFSET.sub("", path), address)
        return self._add_line(
            Kind.FRAME,
            address=address,
            offset=int(offset[1], 16) if offset and mode == "user" else address,
            module=self._text(module),
            symbol=self._text(_OFFSET.sub("", symbol)),
            mode=_MODES.index(mode),
            inlined=path == "inlined",
        )

    def _add_line(self, kind: Kind, **said: int) -> int:
        said = {"kind": kind, "address": 0, "offset": 0} | said
        for name, values in self._lines.items():
            values.append(said.get(name, -1))
        return len(self._lines["kind"]) - 1

    def _text(self, text: str) -> int:
        return -1 if text in _UNKNOWN else self._texts.code(text)


def _module_and_mode(path: str, address: int) -> tuple[str, str]:
    """perf prints the kernel as the file that named it. Only a kernel has the highest addresses."""
    if address in XEN_CODE:
        return HYPERVISOR, "hypervisor"
    if path.startswith("[guest."):
        return GUEST_KERNEL, "guest_kernel"
    if _KERNEL_FILE.search(path):
        return KERNEL, "kernel"
    module = bracketed(path)
    in_kernel = module != path or (address >= 1 << 63 and path != "[vsyscall]")
    return module, "kernel" if in_kernel else "user"

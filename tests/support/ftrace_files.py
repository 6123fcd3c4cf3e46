"""Building trace.dat files from the manual's definitions, apart from our layouts."""

import struct
import zlib
from collections import defaultdict

import pyarrow as pa

from tests.support.perf_files import COMMON_FIELDS

DATE, UNAME, OFFSET, TIME_SHIFT, TSC_TO_NS = 1, 5, 7, 12, 14
SWITCH_FIELDS = (
    *(("char prev_comm[16]", 8, 16, 0), ("pid_t prev_pid", 24, 4, 1), ("int prev_prio", 28, 4, 1)),
    *(("int prev_state", 32, 4, 1), ("char next_comm[16]", 36, 16, 0)),
    *(("pid_t next_pid", 52, 4, 1), ("int next_prio", 56, 4, 1)),
)
_FIELD = "\tfield:{};\toffset:{};\tsize:{};\tsigned:{};\n"


class DatFile:
    """Events go to the last page of their CPU and instance. `order` is `<` or `>`."""

    def __init__(self, order="<", long=8, page_size=4096):
        self.order, self.long, self.page_size = order, long, page_size
        self.clocks = {"": "local"}
        self.options = []
        self.kallsyms = self.printk = self.names = ""
        self._formats = []
        # For each instance and CPU, each page's time, lost events and content.
        self._pages = defaultdict(list)
        self._times = {}

    def pack(self, layout, *values):
        return struct.pack(
            self.order + layout.replace("L", "Q" if self.long == 8 else "I"), *values
        )

    def tracepoint(self, name, fields, print_format='""'):
        """Declare an event, given (declaration, offset, size, signed) for each field."""
        system, event = name.split(":")
        common, own = ("".join(_FIELD.format(*f) for f in each) for each in (COMMON_FIELDS, fields))
        number = len(self._formats) + 1
        text = f"name: {event}\nID: {number}\nformat:\n{common}\n{own}\nprint fmt: {print_format}\n"
        self._formats.append((system, text.encode()))
        return number

    def page(self, time, cpu=0, instance="", lost=0):
        """Begin a page, after `lost` events. -1 is a number that the kernel had no room for."""
        self.clocks.setdefault(instance, "local")
        self._pages[instance, cpu].append((time, lost, bytearray()))
        self._times[instance, cpu] = time

    def entry(self, kind, delta, body, cpu=0, instance=""):
        header = kind | delta << 5 if self.order == "<" else kind << 27 | delta
        self._pages[instance, cpu][-1][2].extend(self.pack("I", header) + body)

    def event(self, time, kind, raw=b"", tid=1, cpu=0, instance="", stamped=False):
        """Add an event, after a time extension if it needs one, or else an absolute time stamp."""
        raw = self.pack("HBBi", kind, 0, 0, tid) + raw + bytes(-len(raw) % 4)
        place, pages = (cpu, instance), self._pages[instance, cpu]
        if not pages or len(pages[-1][2]) + len(raw) + 48 > self.page_size:
            self.page(time, *place)
        delta = time - self._times[instance, cpu]
        if stamped or delta >> 27:
            high, low = divmod(time if stamped else delta, 1 << 27)
            self.entry(31 if stamped else 30, low, self.pack("I", high), *place)
            delta = 0
        if len(raw) > 112:
            self.entry(0, delta, self.pack("I", len(raw) + 4) + raw, *place)
        else:
            self.entry(len(raw) // 4, delta, raw, *place)
        self._times[instance, cpu] = time

    def discarded(self, time, cpu=0):
        """Add what is left of an event that a filter rejected."""
        self.entry(29, time - self._times["", cpu], self.pack("I", 12) + b"\xee" * 8, cpu)
        self._times["", cpu] = time

    def switch(self, time, kind, prev, state, following, **place):
        sides = [self.pack("16sii", b"t%d" % tid, tid, 120) for tid in (prev, following)]
        self.event(time, kind, sides[0] + self.pack("i", state) + sides[1], prev, **place)

    def write(self, path, version=6, compression="none"):
        opening = b"\x17\x08\x44tracing%d\0" % version
        opening += self.pack("BBI", self.order == ">", self.long, self.page_size)
        data = self._version_6(opening) if version == 6 else self._version_7(opening, compression)
        path.write_bytes(data)
        return path

    def _sized(self, size, content):
        content = content.encode() if isinstance(content, str) else content
        return self.pack(size, len(content)) + content

    def _parts(self):
        """List the sections 16 to 21, which version 6 has in the same order."""
        start = 8 + self.long
        page = (("u64 timestamp", 0, 8, 0), ("local_t commit", 8, self.long, 1))
        page += (("int overwrite", 8, 1, 1), ("char data", start, self.page_size - start, 1))
        ring = b"header_page\0" + self._sized("Q", "".join(_FIELD.format(*f) for f in page))
        own = [self._sized("Q", text) for system, text in self._formats if system == "ftrace"]
        others = [
            system.encode() + b"\0" + self.pack("I", 1) + self._sized("Q", text)
            for system, text in self._formats
            if system != "ftrace"
        ]
        return [
            ring + b"header_event\0" + self._sized("Q", ""),
            *(self.pack("I", len(listed)) + b"".join(listed) for listed in (own, others)),
            *map(self._sized, "IIQ", (self.kallsyms, self.printk, self.names)),
        ]

    def _cpu_data(self, instance, cpu):
        data = b""
        for time, lost, content in self._pages.get((instance, cpu), ()):
            commit = len(content) | bool(lost) << 31 | (lost > 0) << 30
            page = self.pack("QL", time, commit) + content + self.pack("L", max(lost, 0))
            data += page.ljust(self.page_size, b"\0")
        return data

    def _options(self, listed):
        return b"".join(self.pack("H", kind) + self._sized("I", body) for kind, body in listed)

    def _aligned(self, data):
        return data + bytes(-len(data) % self.page_size)

    def _version_6(self, opening):
        cpus = range(1 + max(cpu for _, cpu in self._pages))

        def head(places):
            buffers = [
                (3, self.pack("Q", at) + name.encode() + b"\0") for name, at in places if name
            ]
            options = self._options([*self.options, (4, b"\0"), *buffers]) + bytes(2)
            return (
                opening
                + b"".join(self._parts())
                + self.pack("I", len(cpus))
                + b"options  \0"
                + options
            )

        data, places = head([(name, 0) for name in self.clocks]), []
        for name, clock in self.clocks.items():
            places.append((name, len(data)))
            clock = self._sized("Q", f"[{clock}]\n")
            at = len(self._aligned(data + bytes(10 + 16 * len(cpus)) + clock))
            data, parts = data + b"flyrecord\0", [self._cpu_data(name, cpu) for cpu in cpus]
            for part in parts:
                data, at = data + self.pack("QQ", at, len(part)), at + len(part)
            data = self._aligned(data + clock) + b"".join(parts)
        return head(places) + data[len(head(places)) :]

    def _version_7(self, opening, compression):
        is_packed = compression != "none"

        def packed(content):
            if not is_packed:
                return content
            body = (
                zlib.compress(content)
                if compression == "zlib"
                else pa.compress(content, "zstd", True)
            )
            return self.pack("II", len(body), len(content)) + body

        def section(kind, content, flags=is_packed):
            return self.pack("HHIQ", kind, flags, 0, len(content)) + content

        opening += compression.encode() + b"\0\0"
        data, options = opening + bytes(8), [*self.options]
        for kind, part in enumerate(self._parts(), 16):
            options.append((kind, self.pack("Q", len(data))))
            data += section(kind, packed(part))
        for name, clock in self.clocks.items():
            cpus = sorted(cpu for instance, cpu in self._pages if instance == name)
            buffer = self.pack("Q", len(data)) + f"{name}\0{clock}\0".encode()
            buffer += self.pack("II", self.page_size, len(cpus))
            start, data = len(data), data + bytes(16)
            for cpu in cpus:
                pages, size = self._cpu_data(name, cpu), self.page_size
                chunks = [packed(pages[at : at + size]) for at in range(0, len(pages), size)]
                data = self._aligned(data)
                buffer += self.pack("IQQ", cpu, len(data), sum(map(len, chunks)))
                data += self.pack("I", len(chunks)) * is_packed + b"".join(chunks)
            data = data[:start] + section(3, data[start + 16 :])
            options.append((3, buffer))
        options.append((8, self.pack("I", 1 + max(cpu for _, cpu in self._pages))))
        last = section(0, self._options([*options, (0, bytes(8))]), 0)
        return opening + self.pack("Q", len(data)) + data[len(opening) + 8 :] + last


def enlarge(original, path, megabytes):
    """Repeat the pages of a little-endian version 6 file, each time one second later."""
    data = original.read_bytes()
    table = data.index(b"flyrecord\0") + 10
    first = struct.unpack_from("<Q", data, table)[0]
    places = [struct.unpack_from("<QQ", data, table)]
    while sum(places[-1]) < len(data):
        places.append(struct.unpack_from("<QQ", data, table + 16 * len(places)))
    head, repeats = bytearray(data[:first]), -(-megabytes * 10**6 // (len(data) - first))
    for cpu, (offset, size) in enumerate(places):
        struct.pack_into(
            "<QQ", head, table + 16 * cpu, first + (offset - first) * repeats, size * repeats
        )
    with path.open("wb") as out:
        out.write(head)
        for offset, size in places:
            pages = bytearray(data[offset : offset + size])
            times, stamps = memoryview(pages).cast("Q"), list(_time_stamps(pages))
            for _ in range(repeats):
                out.write(pages)
                for at in range(0, len(times), 4096 // 8):
                    times[at] += 10**9
                for at in stamps:
                    struct.pack_into(
                        "<Q", pages, at, struct.unpack_from("<Q", pages, at)[0] + (10**9 << 5)
                    )


def _time_stamps(pages):
    """Find the entries that hold an absolute time, above their five bits of kind."""
    for page in range(0, len(pages), 4096):
        at, end = page + 16, page + 16 + struct.unpack_from("<H", pages, page + 8)[0]
        while at < end:
            header, word = struct.unpack_from("<II", pages, at)
            if (kind := header & 31) == 31:
                yield at
            at += 8 if kind >= 30 else 4 + (word if kind in (0, 29) else 4 * kind)

"""Building perf.data files from the kernel's own definitions, apart from our layouts."""

import struct

IP, TID, TIME, CALLCHAIN, CPU, PERIOD, RAW, IDENTIFIER = (
    1 << bit for bit in (0, 1, 2, 5, 7, 8, 10, 16)
)
KERNEL, USER, HYPERVISOR, GUEST_KERNEL = 1, 2, 3, 4
CONTEXT_KERNEL, CONTEXT_USER = 2**64 - 128, 2**64 - 512
COMMON_FIELDS = (
    ("unsigned short common_type", 0, 2, 0),
    ("unsigned char common_flags", 2, 1, 0),
    ("unsigned char common_preempt_count", 3, 1, 0),
    ("int common_pid", 4, 4, 1),
)
_HEADER_PAGE = (
    b"\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n"
    b"\tfield: local_t commit;\toffset:8;\tsize:8;\tsigned:1;\n"
    b"\tfield: int overwrite;\toffset:8;\tsize:1;\tsigned:1;\n"
    b"\tfield: char data;\toffset:16;\tsize:4080;\tsigned:1;\n"
)


def _padded(text):
    return text.encode() + bytes(8 - len(text.encode()) % 8)


class PerfFile:
    """Event 0 is cpu-clock. `order` is `<` or `>`. Records are written as they are added."""

    def __init__(self, order="<", timed=True, arch="x86_64"):
        self.order, self.timed, self.arch = order, timed, arch
        self.records = []
        self._formats = []

    def pack(self, layout, *values):
        return struct.pack(self.order + layout, *values)

    def tracepoint(self, name, fields, print_format='""'):
        """Declare an event, given (declaration, offset, size, signed) for each field."""
        system, event = name.split(":")
        common, own = (
            "".join("\tfield:{};\toffset:{};\tsize:{};\tsigned:{};\n".format(*f) for f in listed)
            for listed in (COMMON_FIELDS, fields)
        )
        number = len(self._formats) + 1
        text = f"name: {event}\nID: {number}\nformat:\n{common}\n{own}\nprint fmt: {print_format}\n"
        self._formats.append((system, text.encode()))
        return number

    def record(self, kind, body, misc=0):
        self.records.append(self.pack("IHH", kind, misc, 8 + len(body)) + body)

    def side_record(self, kind, body, time, misc=0, tid=0, cpu=0):
        trailer = self.pack("ii", tid, tid) + self._time(time) + self.pack("IIQ", cpu, 0, 100)
        self.record(kind, body + trailer, misc)

    def comm(self, time, pid, name):
        self.side_record(3, self.pack("ii", pid, pid) + _padded(name), time, tid=pid)

    def fork(self, time, pid, parent):
        self.side_record(7, self.pack("iiiiQ", pid, parent, pid, parent, time), time, tid=pid)

    def mmap(self, time, pid, start, length, path, offset=0, mode=USER):
        body = self.pack("iiQQQ", pid, pid, start, length, offset) + _padded(path)
        self.side_record(1, body, time, mode, pid)

    def lost(self, time, count, cpu=0):
        self.side_record(2, self.pack("QQ", 100, count), time, cpu=cpu)

    def sample(
        self, time, pid=1, ip=0, chain=(), mode=USER, cpu=0, event=0, raw=b"", host_tid=None
    ):
        body = self.pack("QQii", 100 + event, ip, pid, pid) + self._time(time)
        body += self.pack(f"IIQQ{len(chain)}Q", cpu, 0, 7, len(chain), *chain)
        if event:
            raw = self.pack("HBBi", event, 0, 0, host_tid or pid) + raw
            raw += bytes((4 - len(raw)) % 8)
            body += self.pack("I", len(raw)) + raw
        self.record(9, body, mode)

    def write(self, path):
        count, data = len(self._formats) + 1, b"".join(self.records)
        ids = self.pack(f"{count}Q", *range(100, 100 + count))
        attributes = b"".join(self._attribute(event) for event in range(count))
        features = {1: self._tracing_data()} if self._formats else {}
        features |= {3: self._string("built"), 6: self._string(self.arch)}
        start = 104 + len(ids) + len(attributes)
        at, table = start + len(data) + 16 * len(features), b""
        for content in features.values():
            table += self.pack("QQ", at, len(content))
            at += len(content)
        magic = int.from_bytes(b"PERFILE2", "little")
        header = self.pack("7Q", magic, 104, 144, 104 + len(ids), len(attributes), start, len(data))
        header += self.pack("6Q", 0, 0, sum(1 << feature for feature in features), 0, 0, 0)
        path.write_bytes(header + ids + attributes + data + table + b"".join(features.values()))
        return path

    def _time(self, time):
        return self.pack("Q", time) if self.timed else b""

    def _string(self, text):
        return self.pack("I", len(_padded(text))) + _padded(text)

    def _attribute(self, event):
        members = IDENTIFIER | IP | TID | CPU | PERIOD | CALLCHAIN | TIME * self.timed
        # sample_id_all and exclude_guest. Big-endian bit fields start at the high end.
        flags = sum(1 << (bit if self.order == "<" else 63 - bit) for bit in (18, 20))
        kind, members = (2, members | RAW) if event else (1, members)
        attribute = self.pack("II5Q", kind, 128, event, 1, members, 0, flags)
        return attribute.ljust(128, b"\0") + self.pack("QQ", 104 + 8 * event, 8)

    def _tracing_data(self):
        def sized(content):
            return self.pack("Q", len(content)) + content

        data = b"\x17\x08\x44tracing0.6\0" + self.pack("BBI", self.order == ">", 8, 4096)
        data += b"header_page\0" + sized(_HEADER_PAGE) + b"header_event\0" + sized(b"")
        data += self.pack("II", 0, len(self._formats))
        for system, text in self._formats:
            data += system.encode() + b"\0" + self.pack("I", 1) + sized(text)
        return data + self.pack("IIQ", 0, 0, 0)

"""Packs xentrace files by hand, without the reader's layouts, loads them, and asks xenalyze."""

import json
import struct
from functools import cache

import tracekit
from tests.support.environment import content_of, run_peer, shared

IDLE = 0x7FFF
RUNNING, RUNNABLE, BLOCKED, OFFLINE = range(4)


def record(event, time=None, *words):
    header = event | len(words) << 28 | (time is not None) << 31
    stamp = b"" if time is None else struct.pack("<Q", time)
    payload = struct.pack(f"<{len(words)}I", *(word & 0xFFFFFFFF for word in words))
    return struct.pack("<I", header) + stamp + payload


def window(cpu, *records):
    body = b"".join(records)
    return struct.pack("<3I", 0x2001F003, cpu, len(body)) + body


def change(time, domain, vcpu, old, new):
    return record(0x21001 | old << 8 | new << 4, time, domain << 16 | vcpu)


def walk(data):
    """Yield the offset, size, CPU, event, time and words of each record of an undamaged file."""
    at, cpu, times = 0, None, {}
    while at < len(data):
        (header,) = struct.unpack_from("<I", data, at)
        count, timed, event = header >> 28 & 7, header >> 31, header & 0xFFFFFFF
        words = struct.unpack_from(f"<{count}I", data, at + 4 + 8 * timed)
        size = 4 + 8 * timed + 4 * count
        if timed:
            (times[cpu],) = struct.unpack_from("<Q", data, at + 4)
        if event == 0x1F003:
            cpu = words[0]
        elif event != 0x1F002:
            yield at, size, cpu, event, times.get(cpu), words
        at += size


def load(folder, *windows, info=None, **options):
    """Write a capture, and `info` as the output of `xl info`, and load the folder."""
    (folder / "xentrace.bin").write_bytes(b"".join(windows))
    if info is not None:
        (folder / "xl-info.txt").write_text(info)
    return tracekit.load(folder, **options)


def _set_of(name):
    return name.partition("/xentrace.bin")[0].removesuffix("/captures/dom0")


def truth_of(name):
    """Return what was recorded about a shared xentrace."""
    return json.loads(next(shared(_set_of(name)).glob("**/truth.json")).read_text())


@cache
def xenalyze(name, option):
    """Return what xenalyze prints for a shared file: its saved answer, if the set has one.

    A saved answer counts seconds at the true rate of the TSC, and a fresh one at 2.4 GHz.
    """
    saved = shared(_set_of(name)) / f"reference/xenalyze-{option.removeprefix('--')}.txt"
    if any(saved.parent.glob(f"{saved.name}*")):
        return content_of(saved).decode(errors="backslashreplace")
    # Our recordings come from AMD's virtualization, and the corpus from Intel's.
    vendor = [] if name.startswith("corpus") else ["--svm-mode"]
    return run_peer("xenalyze", *vendor, option, shared(name))


def rows(trace, table, *columns):
    """List a table's rows as tuples. Only SQL reaches private tables."""
    query = f"select {', '.join(columns)} from {table}"
    found = trace.sql(query) if table.startswith("_") else trace.table(table)
    return list(zip(*(found[column].to_pylist() for column in columns), strict=True))


def diagnostics(trace):
    found = trace.table("diagnostics").to_pylist()
    return {row["code"].removeprefix("xentrace_"): row for row in found}

"""Interrupts, system calls, kernel functions, VM exits and hypercalls; and each capture's gaps."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, as_text, filtered, narrowed, to_numpy
from tracekit.columns.strings import map_to_ids, map_to_text, used_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Colour, Shape, Slices
from tracekit.converters.timeline.tracks import Section
from tracekit.converters.timeline.vcpus import PLACES_PER_VCPU

_IDLE_DOMAIN = 32767
# The order of the tracks of one CPU or vCPU, under its states. Other categories follow.
_PLACES = {"vmexit": 1, "hypercall": 2, "irq": 3, "softirq": 4}
_COLUMNS = ("dur", "track", "category", "name", "cpu", "domain", "vcpu", "tid")
# A caller was entered before its callee, which settles the order where their times are the same.
_CALLS_IN_ORDER = """from (select *, row_number() over () as entered from drawn)
    where category = 'function' order by ts, dur desc nulls first, entered"""


def draw_slices(canvas: Canvas) -> Iterator[Shape]:
    with_calls = {}
    for source, batch in canvas.by_source("slices", _COLUMNS):
        codes, categories = used_text(batch["category"])
        for code, category in enumerate(categories.to_pylist()):
            if category == "function":
                with_calls[source] = True
                continue
            rows = filtered(batch, codes == code)
            yield Slices(
                category,
                _tracks(canvas, source, category, rows),
                to_numpy(rows["ts"]),
                None if rows["dur"].null_count == len(rows) else to_numpy(rows["dur"]),
                rows["name"],
            )
    for source in with_calls:
        yield from _draw_calls(canvas, source)


def _draw_calls(canvas: Canvas, source: str) -> Iterator[Slices]:
    """Nest the calls of kernel functions, on a track for each thread. One with no end is a mark."""
    tables = canvas.tables
    comms = {
        r["tid"]: r["comm"] for r in tables.table("_threads", ["tid", "comm"], source).to_pylist()
    }
    group = canvas.tracks.get(canvas.source_group(source), "Kernel functions", Section.THREADS)

    def track(name: str, tid: int | None) -> int:
        title = f"{comms.get(tid) or 'thread'} [{tid}]" if tid else name
        return canvas.tracks.get(group, title, Section.THREADS, tid or 0)

    names = ["ts", "dur", "track", "category", "name", "tid"]
    schema = narrowed(tables.schema("slices"), names)
    slices = pa.RecordBatchReader.from_batches(schema, tables.batches("slices", names, source))
    for rows in tables.sql_batches(_CALLS_IN_ORDER, drawn=slices):
        tracks = map_to_ids(track, as_text(rows["track"]), rows["tid"])
        times = to_numpy(rows["ts"]), to_numpy(rows["dur"])
        yield Slices(
            "function", tracks, *times, as_text(rows["name"]), stack=tracks.astype(np.int64)
        )


def _tracks(canvas: Canvas, source: str, category: str, rows: pa.RecordBatch) -> Array:
    place = _PLACES.get(category, PLACES_PER_VCPU - 1)

    def of_cpu(name: str, cpu: int | None) -> int:
        group = canvas.source_group(source)
        return canvas.tracks.get(group, name, Section.KERNEL, (cpu or 0) * PLACES_PER_VCPU + place)

    def of_vcpu(name: str, domain: int | None, vcpu: int | None, cpu: int | None) -> int:
        if domain is None or domain == _IDLE_DOMAIN:
            return of_cpu(name, cpu)
        group = canvas.domain_group(canvas.machine_of[source], domain)
        return canvas.tracks.get(group, name, Section.VCPUS, (vcpu or 0) * PLACES_PER_VCPU + place)

    def of_thread(name: str, tid: int | None) -> int:
        group = canvas.tracks.get(canvas.source_group(source), "System calls", Section.THREADS)
        return canvas.tracks.get(group, name, Section.THREADS, tid or 0)

    if category in ("vmexit", "hypercall"):
        return map_to_ids(of_vcpu, rows["track"], rows["domain"], rows["vcpu"], rows["cpu"])
    if category == "syscall":
        return map_to_ids(of_thread, rows["track"], rows["tid"])
    return map_to_ids(of_cpu, rows["track"], rows["cpu"])


def draw_losses(canvas: Canvas) -> Iterator[Shape]:
    for source, rows in canvas.by_source("losses", ["dur", "cpu", "count", "_cause"]):
        yield Slices(
            "loss",
            map_to_ids(partial(_loss_track, canvas, source), rows["cpu"]),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            map_to_text(lambda cause: cause or "lost", rows["_cause"]),
            {"count": rows["count"]},
            colour=np.full(len(rows), Colour.RED),
        )


def _loss_track(canvas: Canvas, source: str, cpu: int | None) -> int:
    name = f"Losses in {source}" if cpu is None else f"Losses in {source}, CPU {cpu}"
    return canvas.tracks.get(canvas.source_group(source), name, Section.LOSSES, cpu or 0)

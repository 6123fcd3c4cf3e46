"""Each vCPU's states, and which vCPU or host thread ran on each physical CPU."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import pyarrow as pa

from tracekit.columns.arrow import Mask, filtered, is_in, is_valid, to_numpy
from tracekit.columns.strings import map_to_ids, map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import NEUTRAL_COLOURS, Colour, Shape, Slices
from tracekit.converters.timeline.tracks import Section

# Room for the tracks that go under each vCPU's states.
PLACES_PER_VCPU = 8
_COLUMNS = ("dur", "domain", "vcpu", "cpu", "state")
_THREAD_COLUMNS = ("dur", "tid", "comm", "cpu", "state")
_ROLES = {"vhost": "vhost", "main": "QEMU", "other": "QEMU"}
_COLOURS = {
    "running": Colour.GREEN,
    "polling": Colour.LILAC,
    "runnable": Colour.AMBER,
    "blocked": Colour.MIST,
    "offline": Colour.LILAC,
}


def draw(canvas: Canvas) -> Iterator[Shape]:
    for row in canvas.tables.rows("_physical_cpus"):
        _cpu_track(canvas, row["source"], row["cpu"])
    # Slices share a lane only if they come in time order, so the open-ended ones come last.
    edges = list(canvas.by_source("_vcpu_edge_states", _COLUMNS))
    for source, rows in edges:
        yield from _edge_shapes(canvas, source, filtered(rows, ~_reach_the_end(rows)))
    for source, rows in canvas.by_source("vcpu_states", _COLUMNS):
        yield from _shapes(canvas, source, rows)
    for source, rows in edges:
        yield from _edge_shapes(canvas, source, filtered(rows, _reach_the_end(rows)))
    for source, hypervisor in canvas.topology.hypervisor_of_source.items():
        if hypervisor == "kvm" and canvas.tables.has_rows("vcpu_states", source):
            for rows in canvas.batches("thread_states", _THREAD_COLUMNS, source):
                if len(running := _running(rows)):
                    yield _thread_runs(canvas, source, running)


def _shapes(canvas: Canvas, source: str, rows: pa.RecordBatch) -> Iterator[Slices]:
    if len(rows):
        yield _states(canvas, canvas.machine_of[source], rows)
    if canvas.is_hypervisor(source) and len(running := _running(rows)):
        yield _runs(canvas, source, running)


def _running(rows: pa.RecordBatch) -> pa.RecordBatch:
    return filtered(rows, is_in(rows["state"], "running") & is_valid(rows["cpu"]))


def _edge_shapes(canvas: Canvas, source: str, rows: pa.RecordBatch) -> Iterator[Slices]:
    """These are named apart, so that totals by name or category stay those of `vcpu_states`."""
    for slices in _shapes(canvas, source, rows):
        name = map_to_text(lambda name: f"{name} (edge of capture)", slices.name)
        yield replace(slices, category="capture_edge", name=name)


def _reach_the_end(rows: pa.RecordBatch) -> Mask:
    ends = to_numpy(rows["ts"]) + to_numpy(rows["dur"])
    reach: Mask = ends == ends.max()
    return reach


def _cpu_track(canvas: Canvas, source: str, cpu: int) -> int:
    host = canvas.host_group(canvas.machine_of[source])
    return canvas.tracks.get(host, f"Physical CPU {cpu}", Section.CPUS, cpu)


def _states(canvas: Canvas, host: str, rows: pa.RecordBatch) -> Slices:
    def track(domain: int, vcpu: int) -> int:
        group = canvas.domain_group(host, domain)
        return canvas.tracks.get(group, f"vCPU {vcpu}", Section.VCPUS, vcpu * PLACES_PER_VCPU)

    return Slices(
        "vcpu_state",
        map_to_ids(track, rows["domain"], rows["vcpu"]),
        to_numpy(rows["ts"]),
        to_numpy(rows["dur"]),
        rows["state"],
        {"cpu": rows["cpu"]},
        colour=map_to_ids(lambda state: _COLOURS.get(state, Colour.RED), rows["state"]),
    )


def _runs(canvas: Canvas, source: str, rows: pa.RecordBatch) -> Slices:
    host = canvas.machine_of[source]

    def name(domain: int, vcpu: int) -> str:
        return f"{canvas.topology.guest(host, domain).name} v{vcpu}"

    return Slices(
        "vcpu_run",
        map_to_ids(lambda cpu: _cpu_track(canvas, source, cpu), rows["cpu"]),
        to_numpy(rows["ts"]),
        to_numpy(rows["dur"]),
        map_to_text(name, rows["domain"], rows["vcpu"]),
        colour=map_to_ids(partial(_colour, canvas, host), rows["domain"]),
    )


def _thread_runs(canvas: Canvas, source: str, rows: pa.RecordBatch) -> Slices:
    """Every KVM guest's vCPU 0 is called `CPU 0/KVM`, so name its threads after the guest."""
    host, topology = canvas.machine_of[source], canvas.topology

    def name(tid: int, comm: str | None) -> str:
        if (thread := topology.guest_threads.get((host, tid))) is None:
            return comm or "unknown"
        return f"{topology.names[thread.guest]} {_ROLES.get(thread.role, f'v{thread.vcpu}')}"

    def colour(tid: int) -> int:
        thread = topology.guest_threads.get((host, tid))
        return _colour(canvas, host, topology.domain[thread.guest]) if thread else Colour.MIST

    return Slices(
        "host_run",
        map_to_ids(lambda cpu: _cpu_track(canvas, source, cpu), rows["cpu"]),
        to_numpy(rows["ts"]),
        to_numpy(rows["dur"]),
        map_to_text(name, rows["tid"], rows["comm"]),
        {"tid": rows["tid"]},
        colour=map_to_ids(colour, rows["tid"]),
    )


def _colour(canvas: Canvas, host: str, domain: int) -> int:
    """Count the host's domains from 0, however sparse their ids are."""
    earlier = sum((guest.domain or 0) < domain for guest in canvas.topology.guests(host))
    return earlier % NEUTRAL_COLOURS

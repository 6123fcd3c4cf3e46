"""Each machine's own processes, scheduling and samples, kept apart by `machine_id`."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from tracekit.columns.arrow import filtered, nullable, to_numpy
from tracekit.columns.strings import map_to_text
from tracekit.converters.perfetto.packets import Job, packets
from tracekit.converters.perfetto.profiles import SampleWriter
from tracekit.converters.perfetto.scheduling import Scheduler
from tracekit.converters.protobuf.columns import Fields, Repeated
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Samples, Threads, ThreadStates
from tracekit.model.topology import container_name


class MachineWriter:
    """Writes one machine. `number` 0 is Perfetto's default; `sequences` yields unused ids."""

    def __init__(
        self, canvas: Canvas, name: str, number: int, sequences: Iterator[int], origin: int
    ) -> None:
        self._name = name
        self._topology = canvas.topology
        self._number = number
        self._sequences = sequences
        self._origin = origin
        self._header = self._new_sequence()
        self._profiles: dict[str, SampleWriter] = {}
        self._scheduler = Scheduler(canvas, name, self._header, origin)

    def start(self) -> list[memoryview]:
        idle = {"pid": 0, "cmdline": [f"{self._name}: idle", ""]}
        facts = {"system_info": {"machine_name": self._name}, "process_tree": {"processes": idle}}
        return [packets([{**self._header, key: value} for key, value in facts.items()])]

    def add(self, shape: Threads | ThreadStates | Samples) -> Iterator[Job]:
        if isinstance(shape, Threads):
            yield partial(self._process_tree, shape)
        elif isinstance(shape, ThreadStates):
            yield from self._scheduler.add(shape.rows)
        else:
            if shape.event not in self._profiles:
                self._profiles[shape.event] = SampleWriter(self._new_sequence(), self._origin)
            yield self._profiles[shape.event].add(shape)

    @cached_property
    def track_header(self) -> Fields:
        """What starts each packet of its processes' tracks."""
        return self._new_sequence()

    def finish(self) -> list[memoryview]:
        return self._scheduler.finish()

    def _new_sequence(self) -> Fields:
        sequence = next(self._sequences)
        return {"trusted_packet_sequence_id": sequence, "machine_id": self._number or None}

    def _process_name(self, comm: str | None, cgroup: str | None, tid: int) -> str:
        if thread := self._topology.guest_threads.get((self._name, tid)):
            return f"{self._name}: guest {self._topology.names[thread.guest]}"
        container = f" ({container_name(cgroup)})" if cgroup and cgroup != "/" else ""
        return f"{self._name}: {comm or 'unknown'}{container}"

    def _process_tree(self, shape: Threads) -> list[memoryview]:
        """Name each process after its machine too: older UIs only number the machines."""
        rows = filtered(shape.rows, to_numpy(shape.rows["tid"]) > 0)
        pid, tid = to_numpy(rows["pid"]), to_numpy(rows["tid"])
        pid = np.where(pid > 0, pid, tid)
        # A process takes its main thread's name, or failing that its first thread's.
        order = np.lexsort((pid != tid, pid))
        pids, firsts = np.unique(pid[order], return_index=True)
        main = rows.take(nullable(order[firsts]))
        names = map_to_text(self._process_name, main["comm"], main["cgroup"], main["tid"])
        # Without a second argument, Perfetto would cut the name at its first space.
        processes = {"pid": pids, "cmdline": [names.dictionary_decode(), ""]}
        threads = {"tid": tid, "tgid": pid, "name": rows["comm"].dictionary_decode()}
        tree = {
            "processes": Repeated.in_one_row(len(pids), processes),
            "threads": Repeated.in_one_row(len(tid), threads),
        }
        return [packets({**self._header, "process_tree": tree})]

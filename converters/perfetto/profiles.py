"""Samples as `PerfSample` packets, which drive Perfetto's flame graph."""

from functools import partial

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import is_in, to_numpy
from tracekit.columns.strings import used_text
from tracekit.converters.perfetto.packets import (
    STATE_CLEARED,
    Job,
    interned,
    interned_text,
    packets,
)
from tracekit.converters.protobuf.columns import Fields, Repeated, When
from tracekit.converters.timeline.shapes import Samples

_MODES = {
    "kernel": "MODE_KERNEL",
    "user": "MODE_USER",
    "hypervisor": "MODE_HYPERVISOR",
    "guest_kernel": "MODE_GUEST_KERNEL",
    "guest_user": "MODE_GUEST_USER",
}
# A frame without a mapping would lose its whole stack.
_ROOT_MODULE = "[machine]"


class SampleWriter:
    """The samples of one event on one machine: a sequence, which Perfetto calls a session."""

    def __init__(self, header: Fields, origin: int) -> None:
        self._header = header
        self._origin = origin

    def add(self, samples: Samples) -> Job:
        return partial(self._encode, samples)

    def _encode(self, samples: Samples) -> list[memoryview]:
        rows = samples.rows
        state = {
            **self._header,
            "sequence_flags": STATE_CLEARED,
            "trace_packet_defaults": {
                "perf_sample_defaults": {"timebase": {"name": samples.measure}}
            },
            "interned_data": _interned_stacks(samples),
        }
        tid = np.maximum(to_numpy(rows["tid"]), 0)
        pid = to_numpy(rows["pid"])
        sample = {
            "cpu": to_numpy(rows["cpu"], 0),
            "pid": np.where(pid < 0, tid, pid),
            "tid": tid,
            "callstack_iid": samples.stack + 1,
            # The schema asks for a running total, but since v54 the flame graph adds these up.
            "timebase_count": to_numpy(rows["period"], 1),
            "cpu_mode": [When(is_in(rows["mode"], ours), mode) for ours, mode in _MODES.items()],
        }
        ts = to_numpy(rows["ts"]) - self._origin
        packet = {"timestamp": ts, **self._header, "perf_sample": sample}
        return [packets(state), packets(packet, len(rows))]


def _interned_stacks(samples: Samples) -> Fields:
    """Intern the batch's stacks. The root frames take the first ids, and the first mapping."""
    stacks, roots = samples.stacks, len(samples.roots)
    module_codes, modules = used_text(stacks.modules)
    paths = [_ROOT_MODULE, *map(_mapping_path, modules.to_pylist())]
    functions = pa.concat_arrays([pa.array(samples.roots), stacks.functions.dictionary_decode()])
    frames = {
        "function_name_id": np.arange(1, len(functions) + 1),
        "mapping_id": np.append(np.ones(roots, np.int32), module_codes + 2),
    }
    frame_ids = [*range(1, roots + 1), Repeated(stacks.bounds, stacks.frames + roots + 1)]
    return {
        "mapping_paths": interned_text("str", pa.array(paths)),
        "mappings": interned(len(paths), {"path_string_ids": np.arange(1, len(paths) + 1)}),
        "function_names": interned_text("str", functions),
        "frames": interned(len(functions), frames),
        "callstacks": interned(len(stacks.bounds) - 1, {"frame_ids": frame_ids}),
    }


def _mapping_path(module: str) -> str:
    # Perfetto logs an error for any file in Android's scratch folder, if it is spelt as usual.
    respelt = module.replace("/data/local/tmp/", "/data/local/./tmp/", 1)
    # It puts a slash before each part of a path itself.
    return respelt.removeprefix("/")

"""One sample for each call path, with a value for CPU time and two for each event."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.accounting import Profile, build_profile, require_content
from tracekit.analysis.profile.measures import CPU_TIME, choose_measures
from tracekit.analysis.profile.off_cpu import build_off_cpu_profile
from tracekit.analysis.profile.paths import CallPaths
from tracekit.columns.arrow import Array, contiguous, to_numpy
from tracekit.converters.pprof.schema import ProfileMessage
from tracekit.converters.protobuf.columns import Fields, Repeated, encode
from tracekit.model.tables import Tables
from tracekit.model.writing import Output, WriteOptions


@dataclass(frozen=True)
class _SampleType:
    name: str
    unit: str
    # The arguments of `CallPaths.totals` that give its values.
    column: str
    label: str | None = None


class _Writer:
    """Repeated fields may come in any number of pieces, so each is written when it is ready."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._string_count = 0
        self.strings(pa.array([""]))

    def write(self, fields: Fields, rows: int = 1) -> None:
        if rows:
            self._output.write(encode(ProfileMessage, fields, rows))

    def strings(self, texts: pa.Array | pa.ChunkedArray) -> Array:
        """Add to the string table, and return the indices. Null is the empty string."""
        self.write({"string_table": contiguous(texts).fill_null("")}, len(texts))
        self._string_count += len(texts)
        return np.arange(self._string_count - len(texts), self._string_count)


def write(tables: Tables, output: Output, options: WriteOptions) -> None:
    profile = build_off_cpu_profile(tables) if options.off_cpu else build_profile(tables)
    require_content(profile)
    for entry in profile.log:
        output.report(entry.problem, entry.count, **entry.details)
    writer, types = _Writer(output), _sample_types(profile)
    names = writer.strings(pa.array([each.name for each in types]))
    units = writer.strings(pa.array([each.unit for each in types]))
    writer.write({"sample_type": {"type": names, "unit": units}}, len(types))
    measure = choose_measures(profile)[0]
    default = 0 if measure == CPU_TIME else [each.name for each in types].index(measure.name)
    duration = measure.duration(profile)
    writer.write({"default_sample_type": int(names[default]), "duration_nanos": duration})
    found = CallPaths(profile, profile.sites)
    _write_frames(
        writer, found.frames, {module: id_ for (_, module), id_ in profile.build_ids.items()}
    )
    _write_samples(writer, found, types)


def _sample_types(profile: Profile) -> list[_SampleType]:
    types = []
    if any(machine.method for machine in profile.machines):
        types.append(_SampleType("cpu", "nanoseconds", "cpu_ns"))
    for label, kind in {each.label: each.kind for each in profile.events}.items():
        types.append(
            _SampleType(label, "nanoseconds" if kind == "clock" else "count", "period", label)
        )
        if kind != "tracepoint":
            types.append(_SampleType(f"{label}_samples", "count", "samples", label))
    return types


def _write_frames(writer: _Writer, frames: pa.Table, build_ids: dict[str, str]) -> None:
    """A frame is a function and its one location. Ids start at 1."""
    modules = pc.unique(frames["module"])
    # pprof calls the first mapping the profiled program, so that is the one without a name.
    modules = modules.take(pc.array_sort_indices(modules, null_placement="at_start"))
    mapping = {
        "id": np.arange(len(modules)) + 1,
        "filename": writer.strings(modules),
        "build_id": writer.strings(pa.array(map(build_ids.get, modules.to_pylist()), pa.string())),
        "has_functions": True,
    }
    writer.write({"mapping": mapping}, len(modules))
    ids = np.arange(len(frames)) + 1
    mapping_ids = to_numpy(pc.index_in(frames["module"], modules)) + 1
    writer.write({"function": {"id": ids, "name": writer.strings(frames["name"])}}, len(ids))
    location = {"id": ids, "mapping_id": mapping_ids, "line": {"function_id": ids}}
    writer.write({"location": location}, len(ids))


def _write_samples(writer: _Writer, found: CallPaths, types: list[_SampleType]) -> None:
    totals = [found.totals(each.column, each.label) for each in types]
    for part, paths in found.parts():
        # pprof lists a stack from its leaf. Reversing everything does that, and reverses the paths.
        bounds = to_numpy(paths.offsets)
        locations = Repeated(bounds[-1] - bounds[::-1], to_numpy(paths.values)[::-1] + 1)
        values = [own[part][::-1] for own in totals]
        writer.write({"sample": {"location_id": locations, "value": values}}, len(paths))

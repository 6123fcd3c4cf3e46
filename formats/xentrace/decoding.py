"""From a chunk of records to the named fields of each event in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, Mask, nullable
from tracekit.formats.binary.layout import Field, fields_of
from tracekit.formats.binary.on_demand import OnDemand
from tracekit.formats.binary.records import gather_field
from tracekit.formats.xentrace._grouping import group_rows
from tracekit.formats.xentrace.dialect import FORMS, Dialect
from tracekit.formats.xentrace.first_pass import FRAMING
from tracekit.formats.xentrace.layouts import framing
from tracekit.formats.xentrace.layouts.framing import Form
from tracekit.formats.xentrace.layouts.host import UNKNOWN
from tracekit.formats.xentrace.merging import Chunk

_WORD = fields_of(framing.WORD)["word"]
_LARGEST_ID = np.iinfo(np.int16).max


@dataclass
class Event:
    """The records of one event in one chunk, in order. A field is 0 where it is not `valid`."""

    name: str
    chunk: Chunk
    # The event's id, if it has only one in the whole file.
    only_code: int | None
    rows: Int64s
    fields: Mapping[str, Array] = field(default_factory=dict)
    valid: dict[str, Mask] = field(default_factory=dict)
    _columns: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def times(self) -> Int64s:
        return self._own("times")

    @property
    def cpus(self) -> Array:
        return self._own("cpus")

    @property
    def offsets(self) -> Int64s:
        """Where each payload starts in the chunk."""
        return self._own("starts")

    @property
    def codes(self) -> Array:
        codes: Array = self._own("headers") & FRAMING["event_mask"]
        return codes

    @property
    def word_counts(self) -> Array:
        counts: Array = self._own("headers") >> FRAMING["words_shift"]
        return counts.astype(np.uint8) & FRAMING["words_mask"]

    def word(self, index: Array | int) -> Array:
        """Read one word of each payload, whether or not the payload is that long."""
        return gather_field(self.chunk.payloads, self.offsets + index * _WORD.size, _WORD)

    def column(self, name: str) -> pa.Array:
        return nullable(self.fields[name], self.valid.get(name))

    def ids(self, name: str) -> Array:
        """Read a field that holds a domain or vCPU id. It is -1 if absent or out of range."""
        if name not in self.fields:
            return np.full(len(self), -1, np.int16)
        ids = self.fields[name].astype(np.int16)
        if self.fields[name].max() > _LARGEST_ID:
            ids[self.fields[name] > _LARGEST_ID] = -1
        if name in self.valid:
            ids[~self.valid[name]] = -1
        return ids

    def _own(self, name: str) -> Array:
        """Take these rows of a column of the chunk, once. Most commands need few of them."""
        if name not in self._columns:
            self._columns[name] = getattr(self.chunk, name).take(self.rows)
        return self._columns[name]


@dataclass(frozen=True)
class _Plan:
    """How one event is read in this file. `types` holds every field that any of `forms` has."""

    name: str
    forms: list[Form]
    types: dict[str, np.dtype[Any]]
    only_code: int | None


class Decoder:
    """Decodes chunks of one file, on any thread."""

    def __init__(self, dialect: Dialect) -> None:
        # Kinds past the limit have the number -1, and so take the last entry.
        forms = [*dialect.forms, UNKNOWN]
        names = list(dict.fromkeys(form.name for form in forms))
        self._plans = [_plan(name, dialect) for name in names]
        plans = [names.index(form.name) for form in forms]
        self._plan_of_kind = np.array(plans, np.uint8)
        self._form_of_kind = np.array(
            [
                _index(self._plans[plan].forms, form)
                for plan, form in zip(plans, forms, strict=True)
            ],
            np.uint8,
        )

    def decode(self, chunk: Chunk) -> list[Event]:
        events = []
        for index, rows in group_rows(chunk.kinds, self._plan_of_kind).items():
            plan = self._plans[index]
            events.append(Event(plan.name, chunk, plan.only_code, rows))
            self._read_fields(events[-1], plan)
        return events

    def _read_fields(self, event: Event, plan: _Plan) -> None:
        chunk, rows = event.chunk, event.rows
        if len(plan.forms) == 1:
            places = fields_of(plan.forms[0].layout)
            # Not the event itself, which would then hold its chunk until a garbage collection.
            bare = replace(event)

            def read(name: str) -> Array:
                values = gather_field(chunk.payloads, bare.offsets, places[name])
                return values.astype(plan.types[name], copy=False)

            event.fields = OnDemand(places, read)
            return
        event.fields = {name: np.zeros(len(rows), kind) for name, kind in plan.types.items()}
        event.valid = {name: np.zeros(len(rows), np.bool_) for name in plan.types}
        form_of_row = self._form_of_kind[chunk.kinds[rows]]
        for index, form in enumerate(plan.forms):
            chosen = np.flatnonzero(form_of_row == index)
            for name, place in fields_of(form.layout).items():
                event.fields[name][chosen] = gather_field(
                    chunk.payloads, event.offsets[chosen], place
                )
                event.valid[name][chosen] = True


def _plan(name: str, dialect: Dialect) -> _Plan:
    forms = list({id(form): form for form in dialect.forms if form.name == name}.values())
    present = {field for form in forms for field in fields_of(form.layout)}
    # A field has the same type in every file: the widest that any version gives it.
    types: dict[str, np.dtype[Any]] = {}
    for form in FORMS:
        for field_name, place in fields_of(form.layout).items() if form.name == name else ():
            if field_name in present:
                kind = _narrowest_type(place)
                types[field_name] = np.promote_types(types.get(field_name, kind), kind)
    codes = {kind.event for kind in dialect.kinds_of(name)}
    only_code = codes.pop() if len(codes) == 1 and name != UNKNOWN.name else None
    return _Plan(name, forms or [UNKNOWN], types, only_code)


def _narrowest_type(place: Field) -> np.dtype[Any]:
    return (
        np.min_scalar_type((1 << place.bits) - 1) if place.bits else place.dtype.newbyteorder("=")
    )


def _index(forms: list[Form], wanted: Form) -> int:
    return next(index for index, form in enumerate(forms) if form is wanted)

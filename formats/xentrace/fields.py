"""The fields that users see: those of the layouts, and others worked out from ids and bits."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, labels, nullable
from tracekit.formats.binary.layout import fields_of
from tracekit.formats.xentrace import names
from tracekit.formats.xentrace.decoding import Event
from tracekit.formats.xentrace.dialect import Dialect
from tracekit.formats.xentrace.first_pass import FRAMING
from tracekit.formats.xentrace.layouts import hvm, pv, scheduler
from tracekit.model.catalog.records import EVENTS

Fields = dict[str, pa.Array]

# These go into the columns of `events` that have the same names.
_SUBJECT = ("domain", "vcpu")
_TAKEN = frozenset(EVENTS.schema.names)
_ARGUMENT_MASK = (1 << pv.BITS_PER_ARGUMENT) - 1


def public_fields(event: Event, dialect: Dialect) -> Fields:
    fields = {name: event.column(name) for name in event.fields if name not in _SUBJECT}
    if derive := _DERIVATIONS.get(event.name):
        derive(event, dialect, fields)
    return {f"arg_{name}" if name in _TAKEN else name: column for name, column in fields.items()}


def state_changes(event: Event) -> tuple[Array, Array]:
    """Return the old and the new state of runstate changes."""
    codes = event.codes.astype(np.uint16)
    old = codes >> scheduler.OLD_STATE_SHIFT & scheduler.STATE_MASK
    new = codes >> scheduler.NEW_STATE_SHIFT & scheduler.STATE_MASK
    return old, new


def exit_names(reasons: Array, dialect: Dialect) -> pa.DictionaryArray:
    table = names.SVM_EXITS if dialect.vendor == "amd" else names.VMX_EXITS
    return table.of(reasons & hvm.VMX_REASON_MASK)


def _runstate(event: Event, dialect: Dialect, fields: Fields) -> None:
    old, new = state_changes(event)
    fields.update(old_state=labels(old, names.STATES), new_state=labels(new, names.STATES))


def _exit(event: Event, dialect: Dialect, fields: Fields) -> None:
    reasons = event.fields["reason"]
    fields["reason_name"] = exit_names(reasons, dialect)
    if dialect.vendor == "intel":
        fields["reason"] = nullable(reasons & hvm.VMX_REASON_MASK)
        fields["flags"] = nullable(reasons - (reasons & hvm.VMX_REASON_MASK))


def _hypercall(event: Event, dialect: Dialect, fields: Fields) -> None:
    """Name the call, and add each argument that some call in the file has."""
    del fields["present"]
    fields["op_name"] = names.HYPERCALLS.of(event.fields["op"])
    anywhere = np.bitwise_or.reduce([kind.any_bits for kind in dialect.kinds_of(event.name)])
    anywhere >>= fields_of(pv.HYPERCALL)["present"].shift
    position, word_counts = np.ones(len(event), np.uint8), event.word_counts
    for argument in range(pv.ARGUMENTS):
        shift = argument * pv.BITS_PER_ARGUMENT
        if widest := anywhere >> shift & _ARGUMENT_MASK:
            words = (event.fields["present"] >> shift).astype(np.uint8) & _ARGUMENT_MASK
            values = event.word(position)
            if widest > 1:
                values = (
                    values | np.where(words == 2, event.word(position + 1), 0).astype("u8") << 32
                )
            position += words
            valid = (words > 0) & (words < _ARGUMENT_MASK) & (position <= word_counts)
            fields[f"arg{argument}"] = nullable(values, valid)


def _raw_words(event: Event, dialect: Dialect, fields: Fields) -> None:
    word_counts = event.word_counts
    fields["words"] = nullable(word_counts)
    for index in range(FRAMING["words_mask"]):
        fields[f"word{index}"] = nullable(event.word(index), index < word_counts)


def _naming(field: str, table: names.Names) -> Callable[[Event, Dialect, Fields], None]:
    def add_names(event: Event, dialect: Dialect, fields: Fields) -> None:
        fields[f"{field}_name"] = table.of(event.fields[field])

    return add_names


_DERIVATIONS: dict[str, Callable[[Event, Dialect, Fields], None]] = {
    "runstate_change": _runstate,
    "vmexit": _exit,
    "pv_hypercall": _hypercall,
    "pv_subcall": _hypercall,
    "hvm_hypercall": _naming("op", names.HYPERCALLS),
    "hvm_interrupt_window": _naming("origin", names.INTERRUPT_ORIGINS),
    "sched_shutdown": _naming("reason", names.SHUTDOWN_REASONS),
    "sched_shutdown_code": _naming("reason", names.SHUTDOWN_REASONS),
    "guest": _raw_words,
    "unknown": _raw_words,
}

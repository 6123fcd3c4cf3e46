"""Everything that the span readers can report, and the limit of their clocks."""

from tracekit.formats.binary.json_items import MAX_ITEM_BYTES
from tracekit.model.diagnostics import Problem

# Services and hosts beyond these share one clock. `clocks` holds the error between each two.
MAX_CLOCKS = 1024

# What any part of a document raises if it lacks a member, or holds one of the wrong type.
MALFORMED = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)

BAD_SPANS = Problem(
    "spans_malformed",
    "warning",
    "skipped {count} spans or groups of spans that are malformed; the first: {reason}",
)
DAMAGED = Problem(
    "spans_damaged",
    "warning",
    "it is damaged or cut short at {place} ({reason}). The spans there are missing (places in all: "
    "{count}); export the file again",
)
TOO_LARGE = Problem(
    "spans_item_too_large",
    "warning",
    f"skipped {{count}} traces or batches above the item size limit of {MAX_ITEM_BYTES >> 20} MiB, "
    "the first at {place}; export in smaller batches, such as one for each line",
)
ENDS_EARLY = Problem(
    "spans_end_before_start", "warning", "{count} spans end before they start; their `dur` is null"
)
TOO_MANY_CLOCKS = Problem(
    "spans_too_many_clocks",
    "warning",
    f"{{count}} spans are from services and hosts past the limit of {MAX_CLOCKS} clocks, and share "
    "one clock; export fewer services at a time to have each aligned",
)

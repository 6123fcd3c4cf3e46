"""Dealing wide rows out to numbered parts, which can then be joined or sorted one at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, in_plain_text, nullable, plain_schema
from tracekit.columns.groups import rows_by_key
from tracekit.columns.spool import Spool, SpooledRows


def in_parts(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], parts: Sequence[Array], count: int
) -> Iterator[pa.RecordBatch]:
    """Yield parts 0 to `count - 1` as plain text, each with its rows in the order they came.

    `parts` has an array for each batch: each row's part, or -1 to leave it out. A part is yielded
    once no later batch adds to it, so rows that come nearly in order are hardly held.
    """
    schema, spool = plain_schema(schema), Spool()
    lowest = [own.min(initial=count, where=own >= 0) for own in parts]
    lowest_to_come = np.minimum.accumulate([count, *lowest[::-1]])[::-1].tolist()
    waiting: dict[int, list[Iterable[pa.RecordBatch]]] = defaultdict(list)
    nothing = pa.RecordBatch.from_pylist([], schema)

    def joined(part: int) -> pa.RecordBatch:
        shares = [rows for share in waiting.pop(part, ()) for rows in share] or [nothing]
        return shares[0] if len(shares) == 1 else pa.concat_batches(shares)

    done = lowest_to_come[0]
    yield from map(joined, range(done))
    for batch, own, complete in zip(batches, parts, lowest_to_come[1:], strict=True):
        for part, rows in rows_by_key(own):
            if 0 <= part < count:
                # Only parts that will be yielded next are sure to be few.
                share = [in_plain_text(batch.take(nullable(rows)))]
                waiting[part].append(
                    share if part <= complete else SpooledRows(schema, share, spool)
                )
        yield from map(joined, range(done, complete))
        done = complete

"""Numbering the distinct rows of a table, so that long work can be done on integers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.model.arrays import Int64s, contiguous, nullable, numbers


def number_rows(rows: pa.Table | pa.RecordBatch) -> tuple[Int64s, Int64s]:
    """Return each row's number, from 0, and the first row that has each number."""
    numbering = np.zeros(len(rows), np.int64)
    for column in rows.columns:
        coded = pc.dictionary_encode(contiguous(column))
        combined = numbering * (len(coded.dictionary) + 1) + numbers(coded.indices) + 1
        numbering = numbers(pc.dictionary_encode(nullable(combined)).indices).astype(np.int64)
    firsts = np.full(numbering.max(initial=-1) + 1, len(rows))
    np.minimum.at(firsts, numbering, np.arange(len(rows)))
    return numbering, firsts

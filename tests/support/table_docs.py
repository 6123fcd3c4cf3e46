"""Print `docs/tables.md` from the table declarations. `make docs` saves it."""

import pyarrow as pa

from tracekit.model.catalog import TABLES
from tracekit.model.schema import TEXT, is_public

INTRODUCTION = """\
# Tables

<!-- Generated from tracekit/model/catalog/ by `make docs`. -->

Every table here can be queried in every trace, if only empty. These tables and columns are kept
in later releases; those that start with `_` are not.

- Times and durations are int64 nanoseconds. `ts` is on the trace's one timeline: the reference
  machine's Unix time when any source has a wall clock, else the reference source's own clock.
- Unknown is null, never 0.
- Rows have no promised order, apart from `events`.
- A time window (`--start`, `--end`, `--slowest`, `--exchange`) cuts states, slices and losses at
  its edges, and keeps other rows whole if they overlap it.
- In an [archive](archives.md), every table also has the column `trace`.

Each kind of raw record has a table of its own, named `xen.<event>` or `perf.<system>__<event>`:

```sql
select prev_comm, next_comm from perf.sched__sched_switch
```

It has the columns of [`events`](#events), then the record's fields; a field whose name clashes
gets `arg_`. Fields follow the kernel that recorded them, so they are outside the promise above.
`tracekit info` lists a trace's event tables, and `describe TABLE` their fields.
"""


def render():
    sections = [_section(table) for table in TABLES.values() if is_public(table.name)]
    return "\n".join([INTRODUCTION, *sections])


def _section(table):
    lines = [f"## {table.name}", "", f"A row is {table.row}.", ""]
    lines += ["| Column | Type | Meaning |", "|---|---|---|"]
    lines += [_row(column) for column in table.columns if is_public(column.name)]
    return "\n".join(lines) + "\n"


def _row(column):
    values = "".join(f"<br>`{value}`: {meaning}" for value, meaning in column.values.items())
    kind = pa.string() if column.type == TEXT else column.type
    return f"| `{column.name}` | {kind} | {column.meaning}{values} |"


if __name__ == "__main__":
    print(render(), end="")

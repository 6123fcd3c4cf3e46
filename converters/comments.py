"""What was found, as the comments of a pcapng file: on the file, and on single packets."""

from collections import defaultdict

import pyarrow as pa

from tracekit.analysis.latency.story import tell_exchange
from tracekit.columns.arrow import TEXT, as_text, contiguous, null_if_negative, to_numpy
from tracekit.columns.groups import find, rows_by_group
from tracekit.columns.strings import map_to_text
from tracekit.converters import marks
from tracekit.model.tables import Tables, unselected

# Each is told on the request of its worst case, which takes a pass over the tables.
_MOST_STORIES = 5

_NOTES = """
with notes as (
    select journey, 1 as place, note from told
    union select coalesce(journey, request_journey), 2, code || ': ' || cause
        from _finding_cases left join exchanges using (exchange) where code <> 'drops'
    union select journey, 3, 'Dropped after ' || _last_point || coalesce(': ' || drop_reason, '')
        from journeys where outcome = 'dropped'
)
select source, frame, string_agg(note, chr(10) order by place, note) as note
from sightings join notes using (journey) where frame is not null group by all
"""


def file_comments(tables: Tables) -> list[str]:
    """They are about the whole trace. Of healthy services, only a first one is named."""
    whole = unselected(tables)
    verdicts = [v for v in whole.rows("verdicts") if v["rank"] == 1 or v["cause"] != "healthy"]
    titled = [(f"Verdict {row['rank']}, {row['cause']}", row) for row in verdicts]
    titled += [(f"Finding {row['code']}", row) for row in whole.rows("findings")]
    return [f"{title}: {row['message']} {row['advice'] or ''}".strip() for title, row in titled]


class PacketComments:
    """A line for each thing that is known about a packet. Most packets have none."""

    COLUMNS = ("frame", *marks.COLUMNS)

    def __init__(self, tables: Tables) -> None:
        parts = defaultdict(list)
        for batch in tables.sql_batches(_NOTES, told=_told(tables)):
            notes = pa.record_batch({"frame": batch["frame"], "note": as_text(batch["note"])})
            for (source,), rows in rows_by_group(batch, ["source"]):
                parts[source].append(notes.take(rows))
        self._notes = {source: pa.concat_batches(own) for source, own in parts.items()}

    def of(self, source: str, packets: pa.RecordBatch) -> pa.Array:
        """Return the text for some rows of one source, which have `COLUMNS`."""
        notes = pa.nulls(len(packets), TEXT)
        if (known := self._notes.get(source)) is not None:
            rows = find(to_numpy(packets["frame"]), to_numpy(known["frame"]))
            notes = contiguous(known["note"]).take(null_if_negative(rows))
        return map_to_text(_comment, notes, marks.mark_names(packets))


def _comment(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))


def _told(tables: Tables) -> pa.Table:
    """Tell the story of the slowest exchange, and of each verdict's worst, on its request."""
    told = tables.sql(
        f"""select exchange, request_journey, message from exchanges left join (
            select exchange, rank, message from verdicts where cause <> 'healthy'
        ) using (exchange) order by rank, dur desc, exchange limit {_MOST_STORIES}"""
    ).to_pylist()
    told = [row for row in told if row["message"]] or told[:1]
    notes = [
        _comment(
            *tell_exchange(unselected(tables), row["exchange"]).diagnosis,
            row["message"] and f"The worst case of this verdict: {row['message']}",
        )
        for row in told
    ]
    journeys = pa.array([row["request_journey"] for row in told], pa.int64())
    return pa.table({"journey": journeys, "note": pa.array(notes, pa.string())})

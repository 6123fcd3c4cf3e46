"""What was found, as the comments of a pcapng file: on the file, and on single packets."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.story import tell_exchange
from tracekit.columns.arrow import TEXT, as_text, contiguous, null_if_negative, nullable, to_numpy
from tracekit.columns.groups import find, rows_by_group
from tracekit.columns.strings import map_to_text
from tracekit.model.catalog.network import Mark
from tracekit.model.tables import Tables, unselected

# The first that a packet has describes it.
_MARKS = {
    Mark.MIRRORED: "A mirror port's copy of an earlier packet",
    Mark.PROBE: "A keep-alive, or a probe of a shut window",
    Mark.REPAIR: "Retransmission: the receiver lacked this segment",
    Mark.RESENT: "Retransmission",
    Mark.REORDERED: "Out of order, and no retransmission",
}
_FIN_SYN_RST, _RST = 0x07, 0x04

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
    findings = unselected(tables).rows("findings")
    return [f"{row['code']}: {row['message']} {row['advice'] or ''}".strip() for row in findings]


class PacketComments:
    """A line for each thing that is known about a packet. Most packets have none."""

    COLUMNS = ("frame", "_marks", "tcp_window", "tcp_flags", "inner_tcp_flags")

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
        inner = to_numpy(packets["inner_tcp_flags"])
        flags = np.where(inner < 0, to_numpy(packets["tcp_flags"], 0), inner)
        is_shut = (to_numpy(packets["tcp_window"]) == 0) & (flags & _FIN_SYN_RST == 0)
        is_reset = flags & _RST != 0
        return map_to_text(
            _comment, notes, packets["_marks"], nullable(is_shut), nullable(is_reset)
        )


def _comment(note: str | None, marks: int | None, is_shut: bool, is_reset: bool) -> str:
    mark = next((text for bit, text in _MARKS.items() if (marks or 0) & bit), None)
    shut = "Zero window: its sender has stopped reading" if is_shut else None
    return "\n".join(filter(None, (note, mark, shut, "Reset" if is_reset else None)))


def _told(tables: Tables) -> pa.Table:
    """Tell the slowest exchange's story on its request."""
    slowest = tables.sql(
        "select exchange, request_journey from exchanges order by dur desc, exchange limit 1"
    ).to_pylist()
    stories = [tell_exchange(unselected(tables), row["exchange"]) for row in slowest]
    return pa.table(
        {
            "journey": pa.array([row["request_journey"] for row in slowest], pa.int64()),
            "note": pa.array(["\n".join(story.diagnosis) for story in stories], pa.string()),
        }
    )

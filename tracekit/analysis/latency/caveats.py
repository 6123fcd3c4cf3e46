"""What limits the trust in a diagnosis: clock errors, lost records, a narrow view."""

from collections import Counter
from collections.abc import Sequence

from tracekit.analysis.latency.steps import Step
from tracekit.columns.arrow import to_numpy
from tracekit.model.tables import Tables
from tracekit.text import counted, format_latency


def caveats(tables: Tables, steps: Sequence[Step]) -> list[str]:
    return [*_view(tables), *_clocks(tables, steps), _losses(tables)]


def _view(tables: Tables) -> list[str]:
    if len(tables.rows("points")) != 1:
        return []
    return ["With one capture point, the network and the server cannot be told apart."]


def _clocks(tables: Tables, steps: Sequence[Step]) -> list[str]:
    errors = [step.error_ns for step in steps]
    notes = []
    if None in errors:
        notes.append("Steps marked ±? cross clocks that are not aligned; round trips are exact.")
    elif worst := max(filter(None, errors), default=0):
        notes.append(
            f"Clocks put steps off by up to {format_latency(worst)}; round trips are exact."
        )
    if tables.has_rows("vcpu_states") or tables.has_rows("thread_states"):
        bounds = (
            to_numpy(batch["_error_ns"]).max() for batch in tables.batches("waits", ["_error_ns"])
        )
        if (worst := max(bounds, default=0)) > 0:
            notes.append(f"Waits are good to {format_latency(worst)}.")
    return notes


def _losses(tables: Tables) -> str:
    gaps: Counter[str] = Counter()
    for batch in tables.batches("losses", ["source"]):
        gaps[batch["source"][0].as_py()] += len(batch)
    if not gaps:
        return "No capture reports a loss."
    listed = ", ".join(f"{source} ({counted(count, 'gap')})" for source, count in gaps.items())
    return f"Records were lost in {listed}."

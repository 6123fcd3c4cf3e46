"""What a selection was taken from. It is no part of `Tables`, which plug-ins rely on."""

from collections.abc import Sequence

from tracekit.model.tables import Tables
from tracekit.model.windows import Window


class Excerpt(Tables):
    """Some sources, tables or times of `whole`. With no `windows`, all of the time is kept."""

    whole: Tables
    windows: Sequence[Window] | None


def unselected(tables: Tables) -> Tables:
    return tables.whole if isinstance(tables, Excerpt) else tables


def selected_windows(tables: Tables) -> Sequence[Window] | None:
    return tables.windows if isinstance(tables, Excerpt) else None

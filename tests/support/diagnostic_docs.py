"""Print `docs/diagnostics.md` from every `Problem` in the source. `make docs` saves it."""

import re
from collections import defaultdict
from importlib import import_module

from tests.support.environment import ROOT
from tracekit.model.catalog import TABLES

INTRODUCTION = """\
# Diagnostics

<!-- Generated from every `Problem` in the source by `make docs`. -->

Whatever is lost, damaged or guessed is counted under one of these codes. Commands print warnings
and errors on stderr, and `--strict` fails on them. `tracekit info` and the table
[`diagnostics`](tables.md#diagnostics) list the notes too. Those of writing an output, or of
`profile`, come only from that command. Words in ‹angle brackets› are filled in.

| Severity | Means |
|---|---|
"""  # noqa: RUF001
TITLES = {
    "formats": "Reading",
    "inputs": "Inputs",
    "pipeline": "Inputs",
    "batch": "Archives",
    "correlate": "Correlating",
    "analysis": "Analysing",
    "converters": "Writing",
}


def problems_by_title():
    found = defaultdict(set)
    for folder in ("tracekit", "formats", "converters"):
        for path in (ROOT / folder).rglob("*.py"):
            text = path.read_text()
            names = re.findall(r"^(\w+) = Problem\(", text, re.MULTILINE)
            # Those with another's message only repeat what a store holds.
            made = len(re.findall(r'\bProblem\((?!.*"\{message\}")', text))
            assert made == len(names), f"{path}: make each Problem a constant of its module"
            parts = [p for p in path.relative_to(ROOT).with_suffix("").parts if p != "tracekit"]
            for name in names:
                title = TITLES.get(parts[0], "Others")
                title += f": {parts[1]}" if parts[0] in ("formats", "correlate") else ""
                found[title].add(getattr(import_module(".".join(["tracekit", *parts])), name))
    return found


def render():
    [severity] = (column for column in TABLES["diagnostics"].columns if column.name == "severity")
    lines = [f"| `{name}` | {meaning} |" for name, meaning in severity.values.items()]
    order = [*TITLES.values(), "Others"]
    found = problems_by_title()
    for title in sorted(found, key=lambda title: (order.index(title.split(":")[0]), title)):
        lines += ["", f"## {title}", "", "| Code | Severity | Message |", "|---|---|---|"]
        lines += sorted(map(_row, found[title]))
    return INTRODUCTION + "\n".join(lines) + "\n"


def _row(problem):
    message = re.sub(r"\{(\w+)[^{}]*\}", r"‹\1›", problem.template)  # noqa: RUF001
    return f"| `{problem.code}` | {problem.severity} | {message.replace('|', '&#124;')} |"


if __name__ == "__main__":
    print(render(), end="")

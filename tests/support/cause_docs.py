"""Print `docs/causes.md` from the catalog. `make docs` saves it."""

from tracekit.model.catalog import TABLES
from tracekit.model.catalog.waits import KINDS

PAGE = """\
# Causes, waits and findings

<!-- Generated from tracekit/model/catalog/ by `make docs`. -->

Each stretch of a request's time is a *wait* of some kind. A service's verdict names the *cause*
that its waits and failures mostly came to. A *finding* is a known pattern that adds detail.
[Why was it slow?](latency.md) gives the rules.

## Causes

| `verdicts.cause` | Means | From waits of the kinds |
|---|---|---|
{causes}

## Kinds of wait

| `waits.kind` | Means |
|---|---|
{kinds}

## Findings

| `findings.code` | Means |
|---|---|
{findings}
"""


def _values(table, name):
    return next(column.values for column in TABLES[table].columns if column.name == name)


def _rows(values):
    return "\n".join(f"| `{value}` | {meaning} |" for value, meaning in values.items())


def render():
    causes = {}
    for cause, meaning in _values("verdicts", "cause").items():
        kinds = [f"`{name}`" for name, kind in KINDS.items() if kind.cause == cause]
        causes[cause] = f"{meaning} | {', '.join(kinds)}"
    return PAGE.format(
        causes=_rows(causes),
        kinds=_rows(_values("waits", "kind")),
        findings=_rows(_values("findings", "code")),
    )


if __name__ == "__main__":
    print(render(), end="")

"""The rules that claim time, in the order of the kinds in `model/catalog/waits.py`.

A rule is a module with `NEEDS`, the tables of which one must have rows for it to run, and
`claim(parts, context)`. That gets the time which no earlier rule took, and returns a `Claim`.
"""

from importlib import import_module

from tracekit.model.catalog.waits import KINDS

RULES = [
    import_module(f"{__name__}.{name}") for name in dict.fromkeys(k.rule for k in KINDS.values())
]

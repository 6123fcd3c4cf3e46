"""Putting every capture's clock on one timeline. Start at `solve.py`, or docs/clocks.md.

`evidence/` finds links between clocks, with `search/` where events do not name each other, and
`solver/` turns the links into the rows of `clocks`.

A threshold follows from physics or a format, or is a "Budget" of time or memory, or is "Chosen": a
round value with no derivation, at which the recordings in docs/accuracy.md pass tests/clocks.
"""

"""Where exchanges spent their time, and why.

`summary.summarise_latency` gives the whole answer, `story.tell_exchange` that of one exchange, and
`breakdown.exchange_rows` a row for each. All return plain data; text in it comes from captures.
"""

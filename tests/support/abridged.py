"""Checking an abridged trace against the tables that it was written from."""


def assert_slowest_are_whole(trace, drawn, count):
    """Each has its slice, its own packets, and all that its connection carried meanwhile."""
    slowest = trace.sql(
        f"from exchanges where dur is not null order by dur desc, exchange limit {count}"
    ).to_pylist()
    ids = ", ".join(str(row["exchange"]) for row in slowest)
    requests = drawn.tuples(
        "select extract_arg(arg_set_id, 'debug.exchange'), dur from slice "
        "where category = 'exchange'"
    )
    assert {(row["exchange"], row["dur"]) for row in slowest} <= set(requests)
    expected = trace.sql(
        f"""select p.connection, p.frame from packets p
        join (from exchanges where exchange in ({ids})) e
            on p.connection = e.connection and p.ts between e.ts and e.ts + e.dur
        union select p.connection, p.frame from packets p semi join (
            from sightings semi join (from journeys where _exchange in ({ids})) using (journey)
        ) using (source, frame)"""
    )
    packets = drawn.tuples(
        "select extract_arg(arg_set_id, 'debug.connection'), "
        "extract_arg(arg_set_id, 'debug.frame') from slice where category = 'packet'"
    )
    assert len(slowest) == count <= len(expected)
    assert set(zip(*expected.to_pydict().values(), strict=True)) <= set(packets)

"""Looking at what a pcap was read as."""


def column(trace, name, table="packets"):
    return trace.table(table)[name].to_pylist()


def diagnostics(trace):
    rows = trace.table("diagnostics").to_pylist()
    return {row["code"]: row for row in rows if row["code"].startswith("pcap_")}

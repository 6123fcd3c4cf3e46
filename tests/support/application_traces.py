"""Applications' traces of any size, made by repeating real ones later and later."""

import json
import re
from itertools import count

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from tests.support.environment import unpacked

# Longer than any of the recordings.
PERIOD_US = 2_000_000


def enlarge_json(path, megabytes):
    """Repeat Node's and Chromium's events, which between them have every usual phase."""
    documents = (unpacked("applications") / name for name in ("node.json", "chromium.json"))
    events = [event for file in documents for event in json.loads(file.read_text())["traceEvents"]]
    text = ",\n".join(json.dumps(event, separators=(",", ":")) for event in events)
    # Texts alternate with times.
    parts = re.split(r'(?<="ts":)(\d+)', text)
    times = list(map(int, parts[1::2]))
    with path.open("w") as file:
        for copy in count():
            parts[1::2] = [str(time + copy * PERIOD_US) for time in times]
            file.write((",\n" if copy else '{"traceEvents":[') + "".join(parts))
            if file.tell() >= megabytes * 1e6:
                file.write("]}")
                return


def enlarge_protobuf(path, megabytes):
    """Repeat the packets of Perfetto's builder, which all have times of their own."""
    trace = Trace.FromString((unpacked("applications") / "builder.pftrace").read_bytes())
    events = Trace(packet=[packet for packet in trace.packet if packet.HasField("track_event")])
    packets = list(events.packet)
    with path.open("wb") as file:
        file.write(trace.SerializeToString())
        while file.tell() < megabytes * 1e6:
            for packet in packets:
                packet.timestamp += PERIOD_US * 1000
            file.write(events.SerializeToString())

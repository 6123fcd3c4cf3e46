"""Small span files, written by the tests."""

import json

import tracekit

CLIENT, SERVER = {"kind": "CLIENT"}, {"kind": "SERVER", "service": "b"}


def load(folder, content, **options):
    path = folder / "spans"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return tracekit.load(path, **options)


def zipkin(number, parent=None, start=1000, dur=100, service="a", **more):
    span = {"traceId": "a1", "id": f"{number:x}", "parentId": parent and f"{parent:x}"}
    times = {"timestamp": 1_700_000_000_000_001 + start, "duration": dur}
    return span | times | {"name": f"s{number}", "localEndpoint": {"serviceName": service}, **more}

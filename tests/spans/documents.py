"""Small span files, written by the tests."""

import json

import tracekit

CLIENT, SERVER = {"kind": "CLIENT"}, {"kind": "SERVER", "service": "b"}
# Zipkin counts microseconds.
MS = 1000


def load(folder, content, **options):
    path = folder / "spans"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return tracekit.load(path, **options)


def zipkin(number, parent=None, start=1000, dur=100, service="a", **more):
    span = {"traceId": "a1", "id": f"{number:x}", "parentId": parent and f"{parent:x}"}
    times = {"timestamp": 1_700_000_000_000_001 + start, "duration": dur}
    return span | times | {"name": f"s{number}", "localEndpoint": {"serviceName": service}, **more}


def request(number, front=0, way=0, cart=0, query=0, error=None):
    """front calls cart, which queries a database that has no spans. Extra times are in ms."""
    query = (1 + query) * MS
    cart = query + (1 + cart) * MS
    call = cart + (1 + way) * MS
    start, tags = number * 5000 * MS, {"tags": {"error": "500"}} if error else {}
    database = {"remoteEndpoint": {"serviceName": "db"}, "tags": {"error": error} if error else {}}
    spans = [
        zipkin(1, None, start, call + (1 + front) * MS, "front", kind="SERVER", **tags),
        zipkin(2, 1, start + 100, call, "front", kind="CLIENT", **tags),
        zipkin(3, 2, start + 600, cart, "cart", kind="SERVER", name=f"GET /cart/{number}", **tags),
        zipkin(4, 3, start + 700, query, "cart", kind="CLIENT", name="SELECT", **database),
    ]
    return [span | {"traceId": f"{number + 1:x}"} for span in spans]


def traffic(count=50, every=10, usual=None, **slow):
    planted = (slow if number % every == 0 else {} for number in range(count))
    return [span for n, own in enumerate(planted) for span in request(n, **(usual or {}) | own)]

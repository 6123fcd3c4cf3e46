"""One request at several points, and the trees that several requests form."""

import socket

import tracekit
from tests.spans.reading import outcomes, spans_of
from tests.support import pcaps
from tests.support.pcaps import Tap, get, reply

TRACE = "0af7651916cd43dd8448eb211c80319c"
CLIENT, TRANSLATED = socket.inet_aton("10.0.0.1"), socket.inet_aton("198.51.100.1")


def through_nat(packets, start_us):
    """Yield the time, the side of the NAT (0 is the client's) and the frame of each sighting."""
    for index, packet in enumerate(packets):
        sides = (0, 1) if packet[26:30] == CLIENT else (1, 0)
        for delay, side in zip((0, 20), sides, strict=True):
            frame = packet.replace(CLIENT, TRANSLATED) if side else packet
            yield start_us + index * 100 + delay, side, frame


def conversation(requests):
    tap = Tap()
    connection = tap.connect()
    for number in range(requests):
        connection.ask(get(f"/{number}"))
        connection.answer(reply())
    connection.close()
    return tap.packets


def test_both_sides_of_a_nat_in_one_file_give_one_request(tmp_path):
    blocks = [pcaps.section(), *(pcaps.interface((2, name)) for name in (b"in0", b"out0"))]
    for time, side, frame in through_nat(conversation(20), pcaps.EPOCH * 10**6):
        blocks.append(pcaps.enhanced(time, number=side, packet=frame))
    trace = pcaps.load(tmp_path, b"".join(blocks), "nat.pcapng")
    assert [span["dur"] for span in spans_of(trace)] == [120_000] * 20
    assert [span["dur"] for span in spans_of(trace, "server")] == [80_000] * 20


def test_a_replayed_request_is_matched_by_time_where_a_capture_starts_late(tmp_path):
    packets = conversation(1)
    sightings = [each for turn in range(3) for each in through_nat(packets, turn * 10**6)]
    for wanted, name in enumerate(["near.pcap", "far.pcap"]):
        since = wanted * 10**6
        records = [pcaps.record(p, t) for t, side, p in sightings if side == wanted and t >= since]
        (tmp_path / name).write_bytes(pcaps.pcap(records))
    machine = {"*": "router"}
    servers = spans_of(tracekit.load(tmp_path, machine=machine), "server")
    assert [span["source"] for span in servers] == ["near.pcap", "far.pcap", "far.pcap"]
    assert outcomes(tracekit.load(tmp_path, no_correlate=True)) == [("GET /0", 200)] * 5


def test_a_call_belongs_to_the_server_at_its_address(tmp_path):
    """The call to `slow` encloses the two after it, but `front` made one and `fast` the other."""
    tap, connections = Tap(), []
    calls = [("user", "front"), ("front", "slow"), ("front", "fast"), ("fast", "store")]
    names = ["user", "front", "slow", "fast", "store"]
    for number, (caller, callee) in enumerate(calls, 1):
        client, server = (f"10.0.0.{names.index(name) + 1}" for name in (caller, callee))
        connections.append(tap.connect(client=client, server=server))
        connections[-1].ask(get("/", f"Host: {callee}", f"b3: {TRACE}-{number:016x}"))
    for connection in reversed(connections):
        connection.answer(reply())
    trace = tap.load(tmp_path)
    clients, servers = spans_of(trace), spans_of(trace, "server")
    served_by = {span["span_id"]: span["service"] for span in servers}
    assert [served_by.get(span["parent_id"]) for span in clients] == [
        None,
        "front",
        "front",
        "fast",
    ]
    assert [span["service"] for span in clients] == ["10.0.0.1", "front", "front", "fast"]
    assert ["tracekit.parent_inferred" in s["attributes"] for s in clients] == [False, *[True] * 3]

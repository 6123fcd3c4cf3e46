"""A small server and its clients, which `namespaces.py` runs. All of them end by themselves.

traffic.py serve
traffic.py udp|same|ping|tcp ADDRESS COUNT [PORT or REPLY_BYTES]
"""

import json
import signal
import socket
import struct
import sys
import threading
import time

PORT = 9000
LIFETIME_S, PATIENCE_S = 60, 0.5


def serve():
    datagrams = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    datagrams.bind(("::", PORT))
    listener = socket.create_server(("::", PORT), family=socket.AF_INET6, dualstack_ipv6=True)
    threading.Thread(target=answer_streams, args=[listener], daemon=True).start()
    print("listening", flush=True)
    while True:
        datagrams.sendto(*datagrams.recvfrom(65535))


def answer_streams(listener):
    while True:
        with listener.accept()[0] as connection:
            while request := connection.recv(100, socket.MSG_WAITALL):
                connection.sendall(bytes(int(request)))


def ask(sock, payloads, is_answer):
    sock.settimeout(PATIENCE_S)
    for payload in payloads:
        sock.send(payload)
        try:
            while not is_answer(sock.recv(65535), payload):
                pass
        except TimeoutError:
            yield False
        else:
            yield True
        time.sleep(0.002)


def connected(address, port, kind, protocol=0):
    sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind, protocol)
    sock.connect((address, port))
    return sock


def udp(address, count, port=PORT, size=64):
    payloads = (struct.pack("!I", number).ljust(size) for number in range(count))
    return ask(connected(address, port, socket.SOCK_DGRAM), payloads, bytes.__eq__)


def same(address, count):
    return ask(connected(address, PORT, socket.SOCK_DGRAM), [b"again"] * count, bytes.__eq__)


def ping(address, count):
    """The kernel fills in the checksum only for IPv6."""
    kind, protocol = (128, socket.IPPROTO_ICMPV6) if ":" in address else (8, socket.IPPROTO_ICMP)
    echoes = (
        struct.pack("!BxHHH", kind, ~((kind << 8) + 77 + number) & 0xFFFF, 77, number) + bytes(32)
        for number in range(count)
    )
    sock = connected(address, 0, socket.SOCK_RAW, protocol)
    return ask(sock, echoes, lambda reply, request: reply.endswith(request[4:]))


def tcp(address, count, size=100):
    with connected(address, PORT, socket.SOCK_STREAM) as sock:
        for _ in range(count):
            sock.sendall(str(size).encode().ljust(100))
            yield len(sock.recv(size, socket.MSG_WAITALL)) == size
            time.sleep(0.002)


if __name__ == "__main__":
    signal.alarm(LIFETIME_S)
    if sys.argv[1] == "serve":
        serve()
    client = {"udp": udp, "same": same, "ping": ping, "tcp": tcp}[sys.argv[1]]
    print(json.dumps(list(client(sys.argv[2], *map(int, sys.argv[3:])))))

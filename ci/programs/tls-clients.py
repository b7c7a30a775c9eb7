"""Tests kv with Python's ssl module. Usage: tls-clients.py PORT CERTIFICATE values|stalls"""

import socket
import ssl
import sys
import time
from random import Random

PORT = int(sys.argv[1])
CERTIFICATE = sys.argv[2]
CHECK = sys.argv[3]


def connect_tcp() -> socket.socket:
    return socket.create_connection(("127.0.0.1", PORT), timeout=30)


def connect_tls(version: ssl.TLSVersion = ssl.TLSVersion.TLSv1_3) -> ssl.SSLSocket:
    context = ssl.create_default_context(cafile=CERTIFICATE)
    context.minimum_version = version
    context.maximum_version = version
    return context.wrap_socket(connect_tcp(), server_hostname="localhost", suppress_ragged_eofs=False)


def check_set_and_get(client: ssl.SSLSocket, value: bytes, write_size: int) -> None:
    bulk_string = b"$%d\r\n%s\r\n" % (len(value), value)
    request = b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n" + bulk_string + b"GET k\r\n"
    for offset in range(0, len(request), write_size):
        client.sendall(request[offset : offset + write_size])

    with client.makefile("rb") as replies:
        assert replies.read(5 + len(bulk_string)) == b"+OK\r\n" + bulk_string


def check_values() -> None:
    for version in ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3:
        client = connect_tls(version)
        check_set_and_get(client, Random(1).randbytes(10 << 20), 1 << 20)
        check_set_and_get(client, Random(2).randbytes(100_000), 1)
        print(f"ssl, {client.version()}: 10 MiB, and 100,000 records of one byte")
        client.unwrap()  # Raises unless kv responds with close_notify.


def measure_max_session_seconds() -> float:
    durations: list[float] = []
    for _ in range(50):
        start_time = time.monotonic()
        with connect_tls() as client:
            check_set_and_get(client, b"value", 1000)
        durations.append(time.monotonic() - start_time)
    return max(durations)


def check_stalled_handshakes() -> None:
    baseline_seconds = measure_max_session_seconds()

    start_time = time.monotonic()
    stalled_clients = [connect_tcp() for _ in range(2000)]
    for client in stalled_clients[::2]:
        client.sendall(b"\x16\x03\x01\x02\x00\x01")  # The start of a ClientHello.
    loaded_seconds = measure_max_session_seconds()
    assert time.monotonic() - start_time < 10, "the sessions were blocked until the 10 s handshake timeout"

    for client in stalled_clients:
        try:
            assert client.recv(1) == b""
        except ConnectionResetError:
            pass
    close_seconds = time.monotonic() - start_time
    assert close_seconds >= 10, f"the stalled clients were closed after {close_seconds:.1f} s, expected at least 10 s"

    print(f"slowest session: {baseline_seconds * 1e3:.1f} ms idle, {loaded_seconds * 1e3:.1f} ms with stalled clients")
    print(f"all stalled clients were closed after {close_seconds:.1f} s")


CHECKS = {"values": check_values, "stalls": check_stalled_handshakes}
CHECKS[CHECK]()

"""The upstream server and the clients of ci/gateway-soak.

Usage: gateway-peers.py PORT ROLE, where ROLE is one of:

    upstream                      an HTTP server on PORT
    client DIRECTORY              a client that checks each response; the gateway serves its files from DIRECTORY
    exhaustion-client DIRECTORY   the same client during the gateway's fd exhaustion, so any request may fail
    flood                         opens more connections than the gateway's fd limit
    connection-limit LIMIT        checks that a connection beyond LIMIT waits until another closes
"""

import asyncio
import http.client
import socket
import ssl
import struct
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random

PORT = int(sys.argv[1])
ROLE = sys.argv[2]
RANDOM = Random()

# The certificate is replaced while these clients run, so they do not verify it. ci/gateway-soak does, with curl.
TLS_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
TLS_CONTEXT.check_hostname = False
TLS_CONTEXT.verify_mode = ssl.CERT_NONE


def generate_body(path: str) -> bytes:
    """The response body for /UPSTREAM/MODE/COUNT is that path, repeated COUNT times."""
    return path.encode() * int(path.rpartition("/")[2])


async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError, asyncio.IncompleteReadError):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            path = head.split()[1]
            length_tokens = head.partition("content-length: ")[2].split()
            body = await reader.readexactly(int(length_tokens[0])) if length_tokens else generate_body(path)

            response = b"HTTP/1.1 200 OK\r\nx-path: %s\r\n" % path.encode()
            if "chunked" in path:
                response += b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
            else:
                response += b"content-length: %d\r\n\r\n%s" % (len(body), body)

            if "/crash" in path:
                writer.write(response[: -len(body) // 2])
                break
            writer.write(response)
            await writer.drain()
    writer.close()


async def run_upstream() -> None:
    server = await asyncio.start_server(handle_connection, "127.0.0.1", PORT, backlog=1024)
    await server.serve_forever()


def connect_tcp() -> socket.socket:
    return socket.create_connection(("127.0.0.1", PORT), timeout=60)


def connect_tls() -> ssl.SSLSocket:
    return TLS_CONTEXT.wrap_socket(connect_tcp(), suppress_ragged_eofs=False)


def disconnect_mid_request() -> None:
    request, read_size = RANDOM.choice(
        [
            (b"GET /small.txt HT", 0),
            (b"POST /stable/echo/1 HTTP/1.1\r\ncontent-length: 1000\r\n\r\nhalf", 0),
            (b"GET /large.bin HTTP/1.1\r\n\r\n", 1000),
            (b"GET /stable/chunked/100000 HTTP/1.1\r\n\r\n", 1000),
        ]
    )
    with connect_tls() as client:
        client.sendall(request)
        if read_size:
            client.recv(read_size)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", RANDOM.randrange(2), 0))


def check_random_request(client: ssl.SSLSocket, large_file: bytes) -> tuple[str, bool]:
    """Sends one request and checks its response. Returns the result, and whether the connection is reusable."""
    mode = RANDOM.choice(["sized", "chunked", "echo", "crash", "crash-chunked"])
    path = f"/{RANDOM.choice(['stable', 'flaky'])}/{mode}/{RANDOM.randrange(1, 10_000)}"
    if RANDOM.randrange(50) == 0:
        path = "/large.bin"
        mode = "file"
    expected = large_file if mode == "file" else generate_body(path)

    # For an HTTP/1.0 client, EOF delimits a chunked body, which makes truncation hardest to detect.
    version = RANDOM.choice(["1.0", "1.1", "1.1"])
    request = f"GET {path} HTTP/{version}\r\n\r\n".encode()
    if mode == "echo":
        expected = RANDOM.randbytes(RANDOM.randrange(1, 50_000))
        request = f"POST {path} HTTP/{version}\r\ncontent-length: {len(expected)}\r\n\r\n".encode() + expected

    may_fail = ROLE == "exhaustion-client" or path.startswith("/flaky/") or mode.startswith("crash")
    try:
        client.sendall(request)
        with http.client.HTTPResponse(client) as response:
            response.begin()
            body = response.read()
    except (ConnectionError, ssl.SSLEOFError, http.client.IncompleteRead) as error:
        assert may_fail, f"{path}: {error!r}"
        return "aborted", False

    if response.status != 200:
        allowed_statuses = (500,) if mode == "file" else (502, 504)
        assert may_fail and response.status in allowed_statuses, f"{path}: unexpected status {response.status}"
        return "rejected", False
    assert body == expected, f"{path}: the body is incorrect, or was truncated without an error"
    return "correct", not response.will_close


def run_client(duration_seconds: float) -> None:
    large_file = Path(sys.argv[3], "large.bin").read_bytes()
    result_counts = Counter[str]()
    deadline = time.monotonic() + duration_seconds

    while time.monotonic() < deadline or (not result_counts["correct"] and time.monotonic() < deadline + 30):
        with connect_tls() as client:
            is_reusable = True
            while is_reusable:
                result, is_reusable = check_random_request(client, large_file)
                result_counts[result] += 1
        disconnect_mid_request()
        result_counts["disconnected"] += 1

    assert result_counts["correct"], f"expected at least 1 correct response, got {result_counts}"
    print(*(result_counts[result] for result in ("correct", "rejected", "aborted", "disconnected")))


def flood_connections() -> None:
    """Keeps more connections open than the gateway's fd limit, until this process is killed."""
    connections = [connect_tcp() for _ in range(300)]
    time.sleep(60)
    sys.exit(f"the flood of {len(connections)} connections was not killed within 60 s")


def check_connection_limit() -> None:
    limit = int(sys.argv[3])
    connections = [connect_tls() for _ in range(limit)]
    excess_connection = TLS_CONTEXT.wrap_socket(connect_tcp(), do_handshake_on_connect=False)
    excess_connection.settimeout(1)
    with suppress(TimeoutError):
        excess_connection.do_handshake()
        sys.exit(f"a connection beyond the limit of {limit} completed its handshake")

    connections.pop().close()
    excess_connection.settimeout(60)
    excess_connection.do_handshake()
    print(f"a connection beyond the limit of {limit} waited until another closed")


ROLES: dict[str, Callable[[], None]] = {
    "upstream": lambda: asyncio.run(run_upstream()),
    "client": lambda: run_client(4),
    "exhaustion-client": lambda: run_client(2),
    "flood": flood_connections,
    "connection-limit": check_connection_limit,
}
ROLES[ROLE]()

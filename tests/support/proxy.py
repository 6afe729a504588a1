"""A loopback proxy in front of the test's own S3 server, which fails now and then."""

import random
import select
import socket
import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress

_BUSY = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")


@contextmanager
def flaky_proxy(endpoint, rate, seed=0):
    """Yields its URL, and a count of the requests by their fate and by their first line."""
    rng, counts = random.Random(seed), Counter()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            address = ("127.0.0.1", int(endpoint.rpartition(":")[2]))
            with suppress(OSError), socket.create_connection(address) as server:
                self.relay(self.request, server)

        def relay(self, client, server):
            fate = None
            while ready := select.select([client, server], [], [], 60)[0]:
                data = ready[0].recv(1 << 16)
                if ready[0] is client and data.startswith(_METHODS):
                    fate = (
                        rng.choice(("drop", "busy", "lose reply")) if rng.random() < rate else None
                    )
                    counts.update([fate, data.partition(b"\r\n")[0].decode()])
                if fate == "busy":
                    client.sendall(_BUSY)
                is_reply = ready[0] is server and not data.startswith(b"HTTP/1.1 100")
                if not data or fate in ("drop", "busy") or (fate and is_reply):
                    return
                (server if ready[0] is client else client).sendall(data)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Server(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}", counts
        proxy.shutdown()

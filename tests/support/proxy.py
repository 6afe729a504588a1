"""Loopback proxies in front of a test's own server: one fails at random, and one as it is told."""

import http.client
import http.server
import random
import select
import socket
import socketserver
import threading
from collections import Counter
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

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
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}", counts
        proxy.shutdown()


def s3_error(status, code, message="refused"):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


@contextmanager
def scripted_proxy(endpoint, answer=lambda request: None):
    """Yields its URL and a list of the requests, each with `command`, `path` and `headers`.

    `answer` gives a status and a body, or None to pass the request on. It may call the request's
    `forward` itself. With no `endpoint` it must always answer.
    """
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def serve(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            asked = SimpleNamespace(
                command=self.command, path=self.path, headers=self.headers, forward=self.forward
            )
            requests.append(asked)
            status, body, *headers = answer(asked) or self.forward()
            headers = {"content-length": len(body), **(headers[0] if headers else {})}
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

        def forward(self):
            with closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as server:
                headers = {k: v for k, v in self.headers.items() if k.lower() != "expect"}
                server.request(self.command, self.path, self.body, headers)
                reply = server.getresponse()
                headers = {name.lower(): value for name, value in reply.getheaders()}
                headers.pop("transfer-encoding", None)
                return reply.status, reply.read(), headers

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            """A client that hangs up is no fault of the proxy's."""

    with Server(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}", requests
        finally:
            proxy.shutdown()

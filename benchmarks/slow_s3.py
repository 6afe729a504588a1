"""MinIO on loopback, behind a proxy that delays each request as a distant bucket would."""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DELAY_SECONDS = 0.02
_METHODS = (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")
_KEY, _SECRET = "benchmark", "benchmark-secret"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _relay(source: socket.socket, target: socket.socket, delay: float) -> None:
    """Plain threads and one buffer, since the proxy shares the cores with what it measures."""
    buffer = bytearray(1 << 20)
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while size := source.recv_into(buffer):
            if delay and buffer.startswith(_METHODS):
                time.sleep(delay)
            target.sendall(memoryview(buffer)[:size])
        target.shutdown(socket.SHUT_WR)


def _proxy(listener: socket.socket, upstream: int) -> None:
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", upstream))
        for ends in ((client, server, DELAY_SECONDS), (server, client, 0)):
            threading.Thread(target=_relay, args=ends, daemon=True).start()


@contextmanager
def slow_s3(minio: str, folder: Path) -> Iterator[str]:
    """Points this process's AWS settings at the proxy, and yields MinIO's own endpoint."""
    port, listener = _free_port(), socket.create_server(("127.0.0.1", 0), backlog=256)
    command = [minio, "server", str(folder), "--address", f"127.0.0.1:{port}", "--quiet"]
    settings = {"MINIO_ROOT_USER": _KEY, "MINIO_ROOT_PASSWORD": _SECRET}
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    os.environ.update(
        AWS_ACCESS_KEY_ID=_KEY,
        AWS_SECRET_ACCESS_KEY=_SECRET,
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{listener.getsockname()[1]}",
    )
    threading.Thread(target=_proxy, args=(listener, port), daemon=True).start()
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()

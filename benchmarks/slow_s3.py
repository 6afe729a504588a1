"""MinIO on loopback, behind a proxy that delays each request as a distant bucket would."""

import asyncio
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


async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 20):
            if delay and data.startswith(_METHODS):
                await asyncio.sleep(delay)
            writer.write(data)
            await writer.drain()
    writer.close()


async def _proxy(port: int, upstream: int) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection("127.0.0.1", upstream, limit=1 << 20)
        await asyncio.gather(_relay(reader, requests, DELAY_SECONDS), _relay(replies, writer, 0))

    server = await asyncio.start_server(serve, "127.0.0.1", port, limit=1 << 20, backlog=256)
    await server.serve_forever()


@contextmanager
def slow_s3(minio: str, folder: Path) -> Iterator[str]:
    """Points this process's AWS settings at the proxy, and yields MinIO's own endpoint."""
    port, proxy_port = _free_port(), _free_port()
    command = [minio, "server", str(folder), "--address", f"127.0.0.1:{port}", "--quiet"]
    settings = {"MINIO_ROOT_USER": _KEY, "MINIO_ROOT_PASSWORD": _SECRET}
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    os.environ.update(
        AWS_ACCESS_KEY_ID=_KEY,
        AWS_SECRET_ACCESS_KEY=_SECRET,
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy_port}",
    )
    threading.Thread(target=lambda: asyncio.run(_proxy(proxy_port, port)), daemon=True).start()
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()

"""An S3 server on loopback: the MinIO that COCOSHARD_TEST_S3 names, or else moto."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import s3fs

IS_MINIO = bool(os.environ.get("COCOSHARD_TEST_S3"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline and process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return
        time.sleep(0.1)
    raise RuntimeError(f"{process.args} did not start")


@contextmanager
def s3_server():
    if IS_MINIO:
        yield os.environ["COCOSHARD_TEST_S3"]
        return
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for_port(port, server)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@dataclass
class Bucket:
    endpoint: str
    name: str

    @property
    def options(self):
        return {"endpoint_url": self.endpoint}

    @property
    def flags(self):
        return ["--storage-option", f"endpoint_url={self.endpoint}"]

    @property
    def fs(self):
        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)

    def url(self, path):
        return f"s3://{self.name}/{path}"

    def upload(self, folder, path):
        self.fs.put(f"{folder}/", f"{self.name}/{path}/", recursive=True)
        return self.url(path)

    def download(self, path, folder):
        self.fs.get(f"{self.name}/{path}/", f"{folder}/", recursive=True)
        return folder

"""An S3 server on loopback: the MinIO that COCOSHARD_TEST_S3 names, or else moto."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import s3fs

from support.sources import snapshot, write_files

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
    # By ETag. The tests that stop a build at every step would otherwise fetch each file every time.
    _contents: dict = field(default_factory=dict, repr=False)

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
        for name, tag in self._tags(path).items():
            if tag not in self._contents:
                self._contents[tag] = self.fs.cat_file(self.url(f"{path}/{name}"))
            write_files(Path(folder), {name: self._contents[tag]})
        return folder

    def mirror(self, folder, path):
        """Make the files under `path` those of a folder, in as few requests as may be."""
        files, tags = snapshot(folder), self._tags(path)
        if extra := [{"Key": f"{path}/{name}"} for name in tags.keys() - files.keys()]:
            self.fs.call_s3("delete_objects", Bucket=self.name, Delete={"Objects": extra})
        for name, data in files.items():
            if self._contents.get(tags.get(name)) != data:
                reply = self.fs.call_s3(
                    "put_object", Bucket=self.name, Key=f"{path}/{name}", Body=data
                )
                self._contents[reply["ETag"]] = data

    def _tags(self, path):
        page = self.fs.call_s3("list_objects_v2", Bucket=self.name, Prefix=f"{path}/")
        assert not page["IsTruncated"]
        return {item["Key"][len(path) + 1 :]: item["ETag"] for item in page.get("Contents", ())}

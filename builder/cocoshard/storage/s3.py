"""A prefix in an S3 bucket, where writes are atomic and a create can be conditional."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from cocoshard.base.errors import MissingFileError, StorageError
from cocoshard.storage.remote import RemoteStore
from cocoshard.storage.store import Stat

# s3fs's defaults hold up to 500 MB for each upload.
_UPLOAD = {"chunksize": 8 << 20, "max_concurrency": 4}
_CLIENT_CONFIG = {
    "max_pool_connections": 128,
    # `faults.retrying` repeats whole operations; botocore's ten attempts would make a wrong
    # endpoint take minutes to report.
    "retries": {"total_max_attempts": 1},
    # Completing an upload or copying a large shard can outlast s3fs's 15 seconds.
    "read_timeout": 60,
    # Signed URLs would otherwise get a form that newer buckets refuse.
    "signature_version": "s3v4",
}


class S3Store(RemoteStore):
    _fetcher: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_fetcher": None}

    def _client_options(self) -> dict[str, Any]:
        from botocore.config import Config

        options, config = super()._client_options(), dict(_CLIENT_CONFIG)
        if "request_checksum_calculation" in Config.OPTION_DEFAULTS:
            # TLS or the signature guards an upload already, and many servers refuse the extra CRC.
            config["request_checksum_calculation"] = "when_required"
        return {**options, "config_kwargs": {**config, **options.get("config_kwargs", {})}}

    def _connect(self, fs: Any) -> None:
        fs.connect()

    def _s3(self, action: str, path: str, method: str, key_as: str = "Key", **more: Any) -> Any:
        def request(full: str) -> Any:
            bucket, _, key = full.partition("/")
            key += "/" if key and key_as == "Prefix" else ""
            return self.fs.call_s3(method, Bucket=bucket, **{key_as: key}, **self.fs.req_kw, **more)

        return self._call(action, path, request)

    def _pages(self, folder: str, **more: Any) -> Iterator[Any]:
        """Not `fs.find`, which takes a missing bucket for an empty folder."""
        while True:
            yield (page := self._s3("list", folder, "list_objects_v2", "Prefix", **more))
            if not page.get("IsTruncated"):
                return
            more["ContinuationToken"] = page["NextContinuationToken"]

    def _list(self, folder: str, **more: Any) -> Iterator[tuple[str, Stat]]:
        start = self._key_start()
        for page in self._pages(folder, **more):
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield item["Key"][start:], Stat(item["Size"], item["ETag"])

    def _key_start(self) -> int:
        """Where in a key the path in this store begins."""
        root = self._full("").partition("/")[2]
        return len(root) + bool(root)

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        return (item for item in self._list(folder) if _is_entered(item[0], folder, enter))

    def sizes(self, folder: str) -> dict[str, int]:
        return {path: stat.size for path, stat in self._list(folder, Delimiter="/")}

    def subfolders(self, folder: str) -> set[str]:
        pages, start = self._pages(folder, Delimiter="/"), self._key_start()
        return {item["Prefix"][start:-1] for p in pages for item in p.get("CommonPrefixes", ())}

    def stat(self, path: str) -> Stat | None:
        try:
            head = self._s3("read", path, "head_object")
        except MissingFileError:
            return None
        return Stat(head["ContentLength"], head["ETag"])

    def read_unchanged(self, path: str, size: int, stamp: str) -> bytes | None:
        import asyncio

        from cocoshard.storage.s3_fetch import Fetcher

        if self._fetcher is None or self._fetcher.fs is not self.fs:
            self._fetcher = Fetcher(self.fs)

        def fetch(full: str) -> tuple[bytes, str]:
            getting = self._fetcher.get(*full.split("/", 1))
            data, etag = asyncio.run_coroutine_threadsafe(getting, self.fs.loop).result()
            return data, etag

        try:
            data, etag = self._call("read", path, fetch)
        except MissingFileError:
            return None
        return data if len(data) == size and etag.strip('"') == stamp.strip('"') else None

    def write(self, path: str, data: bytes) -> None:
        self._call("write", path, lambda full: self.fs.pipe_file(full, data))

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._call("write", path, lambda full: self.fs.pipe_file(full, data, mode="create"))
        except StorageError:
            # Servers refuse in different words, and a write whose reply was lost may have
            # landed. Only the object itself tells.
            found = self.read_if_present(path)
            if found is None:
                raise
            return found == data
        return True

    def put(self, local_path: str, path: str) -> None:
        self._call("write", path, lambda full: self.fs.put_file(local_path, full, **_UPLOAD))
        os.remove(local_path)

    def move(self, old_path: str, new_path: str) -> None:
        self.copy(old_path, new_path)
        self.delete(old_path)

    def delete_folder(self, folder: str) -> None:
        super().delete_folder(folder)
        # The parts of a killed upload are billed but not listed. Not every role may see them.
        with suppress(StorageError):
            page = self._s3("list", folder, "list_multipart_uploads", "Prefix")
            for upload in page.get("Uploads", ()):
                path = upload["Key"][self._key_start() :]
                self._s3("delete", path, "abort_multipart_upload", UploadId=upload["UploadId"])


def _is_entered(path: str, folder: str, enter: Callable[[str], bool]) -> bool:
    """Whether `walk` reaches a path, although S3 lists everything under a prefix at once."""
    position = len(folder)
    while (position := path.find("/", position + 1)) > 0:
        if not enter(path[:position]):
            return False
    return True

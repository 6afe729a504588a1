"""A prefix in an Azure Blob Storage container.

adlfs finds the account and the credentials. The requests go through Azure's own client, because
adlfs does not wait for a copy to end, and takes over a minute to report a wrong address.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import IO, Any, TypeVar, cast

from cocoshard.base.errors import MissingFileError
from cocoshard.storage.bucket import BucketStore, Page
from cocoshard.storage.faults import Refusal, status_of
from cocoshard.storage.store import Stat

T = TypeVar("T")

# `Backoff` repeats requests.
_ONCE = {"retry_total": 0}


class AzureStore(BucketStore):
    extra = "azure"

    def _wait(self, work: Callable[[], Awaitable[T]], timeout: float | None = None) -> T:
        from fsspec.asyn import sync

        return cast(T, sync(self.fs.loop, work, timeout=timeout))

    def _blob(self, container: str, key: str) -> Any:
        return self.fs.service_client.get_blob_client(container, key)

    def _page(self, bucket: str, prefix: str, delimiter: str | None, token: str | None) -> Page:
        container = self.fs.service_client.get_container_client(bucket)

        async def fetch() -> Page:
            find = container.walk_blobs if delimiter else container.list_blobs
            pages = find(prefix or None, include=["metadata"], **_ONCE).by_page(token)
            found = [blob async for blob in await anext(pages)]
            blobs = [blob for blob in found if blob.has_key("size")]
            return Page(
                [(blob.name, stat) for blob in blobs if (stat := _stat(blob))],
                [prefix.name for prefix in found if not prefix.has_key("size")],
                pages.continuation_token,
            )

        return self._wait(fetch, self._backoff.timeout)

    def _head(self, bucket: str, key: str) -> Stat | None:
        blob = self._blob(bucket, key)
        return _stat(self._wait(lambda: blob.get_blob_properties(**_ONCE), self._backoff.timeout))

    def _get(self, bucket: str, key: str, **span: int | None) -> tuple[bytes, Stat | None]:
        blob = self._blob(bucket, key)

        async def fetch() -> tuple[bytes, Stat | None]:
            download = await blob.download_blob(**span, **_ONCE)
            return await download.readall(), _stat(download.properties)

        return self._wait(fetch)

    def _get_unchanged(self, bucket: str, key: str, stamp: str) -> bytes | None:
        data, stat = self._get(bucket, key)
        return data if stat and stat.stamp == stamp else None

    def _cat(self, full: str, start: int, end: int | None) -> bytes:
        span = {"offset": start, "length": end and end - start} if start or end else {}
        bucket, _, key = full.partition("/")
        return self._get(bucket, key, **span)[0]

    def _send(self, bucket: str, key: str, content: bytes | IO[bytes], **how: Any) -> None:
        blob = self._blob(bucket, key)
        self._wait(lambda: blob.upload_blob(content, **how))

    def _write(self, path: str, data: bytes, is_new: bool) -> None:
        how = {"overwrite": not is_new, **_ONCE}
        self._request("write", path, lambda bucket, key: self._send(bucket, key, data, **how))

    def _put(self, local_path: str, path: str) -> None:
        def send(bucket: str, key: str) -> None:
            # With the client's own retries, which repeat one block and not the whole file.
            with open(local_path, "rb") as file:
                self._send(bucket, key, file, overwrite=True, max_concurrency=4)

        self._request("write", path, send)

    def copy(self, old_path: str, new_path: str) -> None:
        source, target = (self._blob(*self._full(p).split("/", 1)) for p in (old_path, new_path))

        async def copy() -> None:
            status = "pending"
            try:
                status = (await target.start_copy_from_url(source.url, **_ONCE))["copy_status"]
            except Exception as error:
                # An earlier attempt, or another publisher, has begun the same copy.
                if status_of(error) != 409 or "pending copy" not in str(error):
                    raise
            while status == "pending":
                await asyncio.sleep(0.2)
                status = (await target.get_blob_properties(**_ONCE)).copy.status
            if status != "success":
                raise Refusal(500, f"the copy ended as {status}")

        self._call("copy", old_path, lambda _: self._wait(copy))

    def delete(self, path: str) -> None:
        def request(bucket: str, key: str) -> None:
            blob = self._blob(bucket, key)
            self._wait(lambda: blob.delete_blob(**_ONCE))

        with suppress(MissingFileError):
            self._request("delete", path, request)


def _stat(blob: Any) -> Stat | None:
    """None for the empty blob that stands for a folder in a hierarchical namespace."""
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    if "true" in (marks.get("hdi_isfolder"), marks.get("is_directory")):
        return None
    return Stat(blob.size, blob.etag.strip('"'))

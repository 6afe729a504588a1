"""Object stores: what they share, and Azure and Google Cloud. S3 has its own module."""

import asyncio
import logging
import threading
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeVar, cast

from cocoshard.base.errors import MissingFileError, StorageError
from cocoshard.base.workers import map_ahead
from cocoshard.storage.faults import Refusal, status_of
from cocoshard.storage.remote import RemoteStore
from cocoshard.storage.store import Stat

T = TypeVar("T")

# How servers say that they do not know a header.
_NOT_UNDERSTOOD = (400, 405, 501)


class Page(NamedTuple):
    """One reply to a request for a listing."""

    files: list[tuple[str, Stat]]
    prefixes: list[str]
    next_token: str | None


class BucketStore(RemoteStore):
    """A prefix in a bucket, which has a flat listing, whole writes and a create on condition.

    Keys are sent as they are, and not as fsspec paths, in which `?`, `#` and `//` have meanings.
    Nor is fsspec's listing used, which takes a missing bucket for an empty folder.
    """

    def _pages(self, folder: str, is_deep: bool) -> Iterator[Page]:
        token = None

        def next_page(full: str) -> Page:
            bucket, key = bucket_and_key(full)
            return self._page(bucket, key and f"{key}/", None if is_deep else "/", token)

        while True:
            yield (page := self._call("list", folder, next_page))
            if not (token := page.next_token):
                return

    def _files(self, folder: str, is_deep: bool) -> Iterator[tuple[str, Stat]]:
        start = self._key_start()
        for page in self._pages(folder, is_deep):
            yield from ((key[start:], stat) for key, stat in page.files if not key.endswith("/"))

    def _key_start(self) -> int:
        """Where in a key the path in this store begins."""
        root = bucket_and_key(self._full(""))[1]
        return len(root) + bool(root)

    def walk(
        self, folder: str = "", enter: Callable[[str], bool] = lambda _: True
    ) -> Iterator[tuple[str, Stat]]:
        return (file for file in self._files(folder, True) if _is_entered(file[0], folder, enter))

    def sizes(self, folder: str) -> dict[str, int]:
        return {path: stat.size for path, stat in self._files(folder, False)}

    def subfolders(self, folder: str) -> set[str]:
        start = self._key_start()
        return {name[start:-1] for page in self._pages(folder, False) for name in page.prefixes}

    def read_unchanged(self, path: str, size: int, stamp: str) -> bytes | None:
        try:
            data = self._call("read", path, lambda full: self._get_unchanged(full, stamp))
        except MissingFileError:
            return None
        return data if data is not None and len(data) == size else None

    def write(self, path: str, data: bytes) -> None:
        self._write(path, data, is_new=False)

    def create(self, path: str, data: bytes) -> bool:
        # Some servers ignore the condition, and would write over an earlier winner.
        if (found := self.read_if_present(path)) is not None:
            return found == data
        try:
            self._write(path, data, is_new=True)
        except StorageError as error:
            # Servers refuse in different words, and a write whose reply was lost may have
            # landed. Only the object itself tells.
            if (found := self.read_if_present(path)) is not None:
                return found == data
            if status_of(error) not in _NOT_UNDERSTOOD:
                raise
            self.write(path, data)
            self.note(
                f"The server of {self.url} refuses conditional writes (If-None-Match), so it "
                "cannot keep two writers apart. Let only one command at a time write there."
            )
            return self.read(path) == data
        return True

    def move(self, old_path: str, new_path: str) -> None:
        self.copy(old_path, new_path)
        self.delete(old_path)

    @abstractmethod
    def _page(self, bucket: str, prefix: str, delimiter: str | None, token: str | None) -> Page: ...

    @abstractmethod
    def _get_unchanged(self, full: str, stamp: str) -> bytes | None:
        """An object's bytes, or None if the reply shows another stamp."""

    @abstractmethod
    def _write(self, path: str, data: bytes, is_new: bool) -> None:
        """Write an object. With `is_new`, the server is to refuse if there is one."""

    @abstractmethod
    def _put(self, local_path: str, path: str) -> None:
        """Upload a file straight to its key, where it appears whole or not at all."""


def bucket_and_key(full: str) -> tuple[str, str]:
    bucket, _, key = full.partition("/")
    return bucket, key


def _is_entered(path: str, folder: str, enter: Callable[[str], bool]) -> bool:
    """Whether `walk` reaches a path, although a bucket lists everything under a prefix at once."""
    position = len(folder)
    while (position := path.find("/", position + 1)) > 0:
        if not enter(path[:position]):
            return False
    return True


# Turns off the retries of Azure's client, since `Backoff` repeats requests.
_ONCE = {"retry_total": 0}


class AzureStore(BucketStore):
    """A prefix in an Azure Blob Storage container.

    adlfs finds the account and the credentials. The requests go through Azure's own client, because
    adlfs does not wait for a copy to end, and takes over a minute to report a wrong address.
    """

    extra = "azure"

    def _wait(self, work: Callable[[], Awaitable[T]], timeout: float | None = None) -> T:
        from fsspec.asyn import sync

        return cast(T, sync(self.fs.loop, work, timeout=timeout))

    def _blob(self, full: str) -> Any:
        return self.fs.service_client.get_blob_client(*bucket_and_key(full))

    def _page(self, bucket: str, prefix: str, delimiter: str | None, token: str | None) -> Page:
        container = self.fs.service_client.get_container_client(bucket)

        async def fetch() -> Page:
            find = container.walk_blobs if delimiter else container.list_blobs
            pages = find(prefix or None, include=["metadata"], **_ONCE).by_page(token)
            found = [blob async for blob in await anext(pages)]
            blobs = [blob for blob in found if blob.has_key("size")]
            return Page(
                [(blob.name, stat) for blob in blobs if (stat := _blob_stat(blob))],
                [prefix.name for prefix in found if not prefix.has_key("size")],
                pages.continuation_token,
            )

        return self._wait(fetch, self._backoff.timeout)

    def _stat(self, full: str) -> Stat | None:
        blob = self._blob(full)
        return _blob_stat(
            self._wait(lambda: blob.get_blob_properties(**_ONCE), self._backoff.timeout)
        )

    def _get(self, full: str, **span: int | None) -> tuple[bytes, Stat | None]:
        blob = self._blob(full)

        async def fetch() -> tuple[bytes, Stat | None]:
            download = await blob.download_blob(**span, **_ONCE)
            return await download.readall(), _blob_stat(download.properties)

        return self._wait(fetch)

    def _get_unchanged(self, full: str, stamp: str) -> bytes | None:
        data, stat = self._get(full)
        return data if stat and stat.stamp == stamp else None

    def _cat(self, full: str, start: int, end: int | None) -> bytes:
        span = {"offset": start, "length": end and end - start} if start or end else {}
        return self._get(full, **span)[0]

    def _send(self, full: str, content: bytes | IO[bytes], **how: Any) -> None:
        blob = self._blob(full)
        self._wait(lambda: blob.upload_blob(content, **how))

    def _write(self, path: str, data: bytes, is_new: bool) -> None:
        self._call(
            "write", path, lambda full: self._send(full, data, overwrite=not is_new, **_ONCE)
        )

    def _put(self, local_path: str, path: str) -> None:
        def send(full: str) -> None:
            # With the client's own retries, which repeat one block and not the whole file.
            with open(local_path, "rb") as file:
                self._send(full, file, overwrite=True, max_concurrency=4)

        self._call("write", path, send)

    def copy(self, old_path: str, new_path: str) -> None:
        source, target = self._blob(self._full(old_path)), self._blob(self._full(new_path))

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

    def _delete(self, full: str) -> None:
        blob = self._blob(full)
        self._wait(lambda: blob.delete_blob(**_ONCE))


def _blob_stat(blob: Any) -> Stat | None:
    """A blob's stat, or None for one that stands for a folder in a hierarchical namespace."""
    marks = {name.lower(): value for name, value in (blob.metadata or {}).items()}
    if "true" in (marks.get("hdi_isfolder"), marks.get("is_directory")):
        return None
    return Stat(blob.size, blob.etag.strip('"'))


# gcsfs logs a traceback for errors that it also raises, which Python would print.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())

_OBJECT = "b/{}/o/{}"
# Statuses that gcsfs has a use for: no such object, a failed condition, a cancelled upload.
_EXPECTED = (404, 412, 499)
# A file's ranges are read side by side, and would each download all of a gzipped one.
_UNPACKING = threading.Lock()


class GcsStore(BucketStore):
    """A prefix in a Google Cloud Storage bucket.

    An object that is stored gzipped is listed with its packed size, and is served unpacked and only
    whole. So it is read to learn its size, and its ranges are cut from the whole.
    """

    extra = "gcs"

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        # The gzipped objects, as they are unpacked, by their full paths.
        self._gzipped: dict[str, Stat] = {}
        # The last of them that was read in ranges: its full path, its stat and its bytes.
        self._unpacked: tuple[str, Stat, bytes] | None = None

    def _open_client(self, **own: Any) -> tuple[Any, str]:
        # The class that fsspec would choose also asks another service what kind a bucket is.
        from gcsfs.core import GCSFileSystem

        session = {**self.options.get("session_kwargs", {}), "raise_for_status": _raise_refusal}
        fs = GCSFileSystem(
            **self.options | {"session_kwargs": session, "use_listings_cache": False}
        )
        return fs, self.url.partition("://")[2]

    def _json(self, path: str, *names: str, **query: Any) -> Any:
        timeout = self._backoff.timeout
        return self.fs.call("GET", path, *names, json_out=True, timeout=timeout, **query)

    def _page(self, bucket: str, prefix: str, delimiter: str | None, token: str | None) -> Page:
        try:
            page = self._json("b/{}/o", bucket, prefix=prefix, delimiter=delimiter, pageToken=token)
        except FileNotFoundError:
            raise Refusal(404, "no such bucket", "NoSuchBucket") from None
        items = page.get("items", [])
        threads = self.threads if any(map(_is_gzipped, items)) else 1
        stats = map_ahead(lambda i: self._object_stat(f"{bucket}/{i['name']}", i), items, threads)
        files = [(item["name"], stat) for item, stat in zip(items, stats, strict=True)]
        return Page(files, page.get("prefixes", []), page.get("nextPageToken"))

    def _stat(self, full: str) -> Stat:
        return self._object_stat(full, self._json(_OBJECT, *bucket_and_key(full)))

    def _object_stat(self, full: str, item: dict[str, Any]) -> Stat:
        # An object that was composed from others has no MD5.
        stamp = f"{item.get('crc32c', '')}-{item.get('md5Hash') or item['generation']}"
        known = self._gzipped.get(full)
        if not _is_gzipped(item):
            self._gzipped.pop(full, None)
            return Stat(int(item["size"]), stamp)
        if not known or known.stamp != stamp:
            known = self._gzipped[full] = Stat(len(self._get(full)[1]), stamp)
        return known

    def _get(self, full: str) -> tuple[Any, bytes]:
        headers, data = self.fs.call("GET", _OBJECT, *bucket_and_key(full), alt="media")
        return headers, data

    def _cat(self, full: str, start: int, end: int | None) -> bytes:
        if (stat := self._gzipped.get(full)) is None:
            return super()._cat(full, start, end)
        with _UNPACKING:
            if not self._unpacked or self._unpacked[:2] != (full, stat):
                self._unpacked = full, stat, self._get(full)[1]
            return self._unpacked[2][start:end]

    def _get_unchanged(self, full: str, stamp: str) -> bytes | None:
        headers, data = self._get(full)
        hashes = ",".join(headers.getall("x-goog-hash", ()))
        return data if not hashes or f"crc32c={stamp.partition('-')[0]}" in hashes else None

    def _write(self, path: str, data: bytes, is_new: bool) -> None:
        mode = "create" if is_new else "overwrite"
        self._call("write", path, lambda full: self.fs.pipe_file(full, data, mode=mode))

    def _put(self, local_path: str, path: str) -> None:
        self._call(
            "write", path, lambda full: self.fs.put_file(local_path, full, chunksize=16 << 20)
        )

    def _delete(self, full: str) -> None:
        self.fs.call("DELETE", _OBJECT, *bucket_and_key(full))


def _is_gzipped(item: dict[str, Any]) -> bool:
    return item.get("contentEncoding") == "gzip"


async def _raise_refusal(reply: Any) -> None:
    """Raise for an error before gcsfs does, which repeats a 401 for long and drops the status."""
    if "upload_id" in reply.url.query and (reply.status == 429 or reply.status >= 500):
        return  # gcsfs repeats one chunk, where `Backoff` would repeat the whole file.
    if reply.status >= 400 and reply.status not in _EXPECTED:
        message = reply.reason
        with suppress(ValueError, LookupError, TypeError):
            message = (await reply.json(content_type=None))["error"]["message"]
        reply.release()
        raise Refusal(reply.status, message)

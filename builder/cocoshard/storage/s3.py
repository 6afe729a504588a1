"""A prefix in an S3 bucket."""

import asyncio
import base64
import hashlib
import os
import ssl
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
import yarl
from s3fs.errors import translate_boto_error

from cocoshard.base import VERSION
from cocoshard.base.errors import MissingFileError, StorageError
from cocoshard.base.workers import for_each, map_ahead
from cocoshard.storage.buckets import BucketStore, Page, bucket_and_key
from cocoshard.storage.faults import Refusal, code_of, explained, status_of
from cocoshard.storage.store import Stat

UPLOAD_PART_BYTES = 8 << 20
# One request copies at most 5 GB, and a smaller one is sooner repeated.
COPY_PART_BYTES = 256 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_CLIENT_CONFIG = {
    "max_pool_connections": 128,
    # botocore otherwise composes its own twice for every request.
    "user_agent": f"cocoshard/{VERSION}",
    # `Backoff` repeats requests; botocore's ten attempts would make a wrong endpoint take minutes
    # to report.
    "retries": {"total_max_attempts": 1},
    # Completing an upload or copying a large shard can outlast s3fs's 15 seconds.
    "read_timeout": 60,
}
# These end the names of directory buckets, and of their access points.
_DIRECTORY_BUCKETS = ("--x-s3", "--xa-s3")


class S3Store(BucketStore):
    """Uses s3fs for its client and credentials, and sends each request itself."""

    _fetcher: "_Fetcher | None" = None
    # What the bucket has shown of itself.
    _wants_checksums = _is_versioned = False

    def _open_client(self, **own: Any) -> tuple[Any, str]:
        from botocore.config import Config
        from botocore.session import Session

        profile = Session(profile=self.options.get("profile")).get_scoped_config()

        def setting(name: str) -> Any:
            return os.environ.get(f"AWS_{name.upper()}") or profile.get(name)

        attempts = str(setting("max_attempts") or "")
        if attempts and not (attempts.isdecimal() and int(attempts)):
            raise ValueError(f"AWS_MAX_ATTEMPTS must be 1 or more, and is {attempts!r}")
        self._backoff.max_attempts = int(attempts) if attempts else None
        config, checksums = dict(_CLIENT_CONFIG), "request_checksum_calculation"
        if checksums in Config.OPTION_DEFAULTS:
            # TLS or the signature guards an upload already, and many servers refuse the extra CRC.
            config[checksums] = (setting(checksums) or "when_required").lower()
        # Signed URLs would otherwise get a form that newer buckets refuse. A directory bucket has a
        # signature of its own, which botocore uses only if none is named.
        if not bucket_and_key(self.url.partition("://")[2])[0].endswith(_DIRECTORY_BUCKETS):
            config["signature_version"] = "s3v4"
        config |= self.options.get("config_kwargs", {})
        # With more concurrency s3fs asks for an object's size before each read.
        fs, root = super()._open_client(config_kwargs=config, max_concurrency=1)
        fs.retries = 1
        fs.connect()
        return fs, root

    def _s3(self, action: str, path: str, method: str, **more: Any) -> Any:
        """Make a request about an object, with retries."""
        return self._call(action, path, lambda full: self._send_for(full, method, **more))

    def _send_for(self, full: str, method: str, **parameters: Any) -> Any:
        bucket, key = bucket_and_key(full)
        return self._send(method, bucket, Key=key, **parameters)

    def _send(self, method: str, bucket: str, **parameters: Any) -> Any:
        given = {name: value for name, value in parameters.items() if value is not None}
        return self.fs.call_s3(method, Bucket=bucket, **self.fs.req_kw, **given)

    def _page(self, bucket: str, prefix: str, delimiter: str | None, token: str | None) -> Page:
        asked = {"Prefix": prefix, "Delimiter": delimiter, "ContinuationToken": token}
        page = self._send("list_objects_v2", bucket, **asked, timeout=self._backoff.timeout)
        return Page(
            [(item["Key"], Stat(item["Size"], item["ETag"])) for item in page.get("Contents", ())],
            [item["Prefix"] for item in page.get("CommonPrefixes", ())],
            page["NextContinuationToken"] if page.get("IsTruncated") else None,
        )

    def _stat(self, full: str) -> Stat:
        head = self._send_for(full, "head_object", timeout=self._backoff.timeout)
        return Stat(head["ContentLength"], head["ETag"])

    def _get_unchanged(self, full: str, stamp: str) -> bytes | None:
        if self._fetcher is None or self._fetcher.fs is not self.fs:
            self._fetcher = _Fetcher(self.fs)
        getting = self._fetcher.get(*bucket_and_key(full))
        data, etag = asyncio.run_coroutine_threadsafe(getting, self.fs.loop).result()
        return data if etag.strip('"') == stamp.strip('"') else None

    def _write(self, path: str, data: bytes, is_new: bool) -> None:
        self._send_bytes(path, "put_object", data, IfNoneMatch="*" if is_new else None)

    def _send_bytes(self, path: str, method: str, data: bytes, **more: Any) -> Any:
        """Upload bytes, with a checksum once the bucket has asked for one, as under Object Lock."""
        if not self._wants_checksums:
            try:
                return self._s3("write", path, method, Body=data, **more)
            except StorageError as error:
                if not _asks_for_checksum(error):
                    raise
                self._wants_checksums = True
        md5 = base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()
        return self._s3("write", path, method, Body=data, ContentMD5=md5, **more)

    def _put(self, local_path: str, path: str) -> None:
        def piece(start: int, end: int) -> bytes:
            with explained("read", local_path), open(local_path, "rb") as file:
                file.seek(start)
                return file.read(end - start)

        def send(start: int, end: int, **part: Any) -> Any:
            return self._send_bytes(path, "upload_part", piece(start, end), **part)

        with explained("read", local_path):
            size = os.path.getsize(local_path)
        if size < 2 * UPLOAD_PART_BYTES:
            self._write(path, piece(0, size), is_new=False)
        else:
            self._in_parts(path, size, UPLOAD_PART_BYTES, send)

    def copy(self, old_path: str, new_path: str) -> None:
        size = self._call("copy", old_path, self._stat).size
        bucket, key = bucket_and_key(self._full(old_path))
        source = {f"CopySource{name}": value for name, value in _customer_key(self.fs).items()}
        source["CopySource"] = {"Bucket": bucket, "Key": key}

        def send(start: int, end: int, **part: Any) -> Any:
            span = f"bytes={start}-{end - 1}" if end - start < size else None
            part |= {**source, "CopySourceRange": span}
            return self._s3("write", new_path, "upload_part_copy", **part)["CopyPartResult"]

        if size <= COPY_PART_BYTES:
            try:
                self._s3("write", new_path, "copy_object", **source)
                return
            except StorageError as error:
                if not _asks_for_checksum(error):  # Which a copy cannot carry, unless in parts.
                    raise
        if size:
            self._in_parts(new_path, size, COPY_PART_BYTES, send)
        else:
            self.write(new_path, b"")

    def _in_parts(
        self, path: str, size: int, step: int, send: Callable[..., Any], may_restart: bool = True
    ) -> None:
        """Make a multipart upload. s3fs would start again whenever one part is refused."""
        step = max(step, -(-size // _MOST_PARTS))
        upload = {"UploadId": self._s3("write", path, "create_multipart_upload")["UploadId"]}

        def send_part(start: int) -> dict[str, Any]:
            number = {"PartNumber": start // step + 1}
            reply = send(start, min(start + step, size), **upload, **number)
            return {"ETag": reply["ETag"], **number}

        try:
            parts = {"Parts": list(map_ahead(send_part, range(0, size, step), _PARTS_AT_ONCE))}
            self._s3("write", path, "complete_multipart_upload", **upload, MultipartUpload=parts)
        except StorageError as error:
            with suppress(StorageError):
                self._s3("delete", path, "abort_multipart_upload", **upload)
            # An upload is also gone once it is complete, and the reply may have been lost.
            if not (may_restart and code_of(error) == "NoSuchUpload"):
                raise
            self._in_parts(path, size, step, send, may_restart=False)

    def _delete(self, full: str) -> None:
        if self._send_for(full, "delete_object").get("DeleteMarker"):
            self._is_versioned = True

    def delete_folder(self, folder: str) -> None:
        super().delete_folder(folder)
        # The parts of a killed upload are billed but not listed. Not every role may see them.
        with suppress(StorageError):
            for upload in self._leftovers(folder, "list_multipart_uploads").get("Uploads", ()):
                path = upload["Key"][self._key_start() :]
                self._s3("delete", path, "abort_multipart_upload", UploadId=upload["UploadId"])
        try:
            while self._is_versioned and self._delete_versions(folder):
                pass
        except StorageError:
            self.note(
                f"The bucket keeps the deleted files of {self.locate(folder.rpartition('/')[0])}/ "
                "as old versions, and would not let them be removed. A lifecycle rule that expires "
                "noncurrent versions under that prefix frees the room."
            )

    def _delete_versions(self, folder: str) -> bool:
        """Delete one page of a folder's old versions, and say whether there are more."""

        def delete(version: dict[str, Any]) -> None:
            path = version["Key"][self._key_start() :]
            with suppress(MissingFileError):
                self._s3("delete", path, "delete_object", VersionId=version["VersionId"])

        page = self._leftovers(folder, "list_object_versions")
        # The markers last: without its marker, a version that may not go would be a file again.
        for kind in ("Versions", "DeleteMarkers"):
            for_each(delete, page.get(kind, ()), self.threads)
        return bool(page.get("IsTruncated"))

    def _leftovers(self, folder: str, method: str) -> Any:
        """List a folder's uploads or versions. A server without them may answer 500 for ever."""
        bucket, key = bucket_and_key(self._full(folder))
        with explained("list", self.locate(folder)):
            return self._backoff.run(lambda: self._send(method, bucket, Prefix=f"{key}/"), False)


def _customer_key(fs: Any) -> dict[str, Any]:
    """The parameters of SSE-C, without which an object can be neither read nor copied."""
    return {k: v for k, v in fs.s3_additional_kwargs.items() if k.startswith("SSECustomer")}


def _asks_for_checksum(error: StorageError) -> bool:
    return status_of(error) == 400 and "content-md5" in str(error).lower()


# A server or a bucket policy that refuses signed URLs refuses them all.
_TRIES_BEFORE_GIVING_UP = 8


class _Fetcher:
    """Gets many small objects, on the file system's own event loop.

    botocore spends about 2 ms of processor time on a request, which caps a build at a few hundred
    images a second. Letting it only sign, and sending the request here, takes a third of that.
    """

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self._session: aiohttp.ClientSession | None = None
        encryption = _customer_key(fs)
        self._settings = {**fs.req_kw, **encryption}
        # Only botocore's own connections honour these.
        is_special = encryption or {"proxies", "client_cert"} & fs.config_kwargs.keys()
        self._tries_left: float = 0 if is_special else _TRIES_BEFORE_GIVING_UP

    async def get(self, bucket: str, key: str) -> tuple[bytes, str]:
        """An object's bytes and ETag. After any trouble botocore asks, as it knows the errors."""
        client = await self.fs.get_s3(bucket)
        request = {"Bucket": bucket, "Key": key, **self._settings}
        if self._tries_left > 0:
            with suppress(aiohttp.ClientError, asyncio.TimeoutError):
                url = await client.generate_presigned_url("get_object", request)
                if found := await self._get(url):
                    self._tries_left = float("inf")
                    return found
            self._tries_left -= 1
        try:
            reply = await client.get_object(**request)
        except client.exceptions.ClientError as error:
            raise translate_boto_error(error) from error
        async with reply["Body"]:
            return await reply["Body"].read(), reply["ETag"]

    async def _get(self, url: str) -> tuple[bytes, str] | None:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    ssl=self._trust() if url.startswith("https") else True
                ),
                timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=60),
                auto_decompress=False,
                skip_auto_headers=["Accept-Encoding"],
                read_bufsize=1 << 20,
                # It would look for proxies on a thread for every request.
                trust_env=any(name.lower().endswith("_proxy") for name in os.environ),
            )
            weakref.finalize(self, _close, self._session, self.fs.loop, os.getpid())
        async with self._session.get(yarl.URL(url, encoded=True), allow_redirects=False) as reply:
            if reply.status == 200 and "ETag" in reply.headers:
                return await reply.read(), reply.headers["ETag"]
            # A busy server is not helped by a second request.
            if reply.status in (429, 503):
                raise Refusal(reply.status, reply.reason or "busy")
        return None

    def _trust(self) -> ssl.SSLContext:
        """The certificate authorities that botocore is set to trust."""
        bundles = [self.fs.client_kwargs.get("verify")]
        bundles += map(os.environ.get, ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"))
        return ssl.create_default_context(cafile=next((b for b in bundles if type(b) is str), None))


def _close(session: aiohttp.ClientSession, loop: asyncio.AbstractEventLoop, owner: int) -> None:
    if os.getpid() == owner and loop.is_running():
        with suppress(Exception):  # It times out if the collector ran on the loop's own thread.
            asyncio.run_coroutine_threadsafe(session.close(), loop).result(timeout=0.5)

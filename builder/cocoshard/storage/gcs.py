"""A prefix in a Google Cloud Storage bucket."""

import logging
from contextlib import suppress
from typing import Any

from cocoshard.base.errors import MissingFileError
from cocoshard.storage.bucket import BucketStore, Page
from cocoshard.storage.faults import Refusal
from cocoshard.storage.store import Stat

# gcsfs logs a traceback for errors that it also raises, which Python would print.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())

_OBJECT = "b/{}/o/{}"
# Statuses that gcsfs has a use for: no such object, a failed condition, a cancelled upload.
_EXPECTED = (404, 412, 499)


class GcsStore(BucketStore):
    extra = "gcs"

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
        files = [(item["name"], _stat(item)) for item in page.get("items", ())]
        return Page(files, page.get("prefixes", []), page.get("nextPageToken"))

    def _head(self, bucket: str, key: str) -> Stat:
        return _stat(self._json(_OBJECT, bucket, key))

    def _get_unchanged(self, bucket: str, key: str, stamp: str) -> bytes | None:
        headers, data = self.fs.call("GET", _OBJECT, bucket, key, alt="media")
        hashes = ",".join(headers.getall("x-goog-hash", ()))
        return data if not hashes or f"crc32c={stamp.partition('-')[0]}" in hashes else None

    def _write(self, path: str, data: bytes, is_new: bool) -> None:
        mode = "create" if is_new else "overwrite"
        self._call("write", path, lambda full: self.fs.pipe_file(full, data, mode=mode))

    def _put(self, local_path: str, path: str) -> None:
        self._call(
            "write", path, lambda full: self.fs.put_file(local_path, full, chunksize=16 << 20)
        )

    def copy(self, old_path: str, new_path: str) -> None:
        self._call("copy", old_path, lambda full: self.fs.cp_file(full, self._full(new_path)))

    def delete(self, path: str) -> None:
        with suppress(MissingFileError):
            self._request("delete", path, lambda *name: self.fs.call("DELETE", _OBJECT, *name))


def _stat(item: dict[str, Any]) -> Stat:
    """An object that was composed from others has no MD5."""
    content = item.get("md5Hash") or item["generation"]
    return Stat(int(item["size"]), f"{item.get('crc32c', '')}-{content}")


async def _raise_refusal(reply: Any) -> None:
    """Before gcsfs sees the reply: it repeats a 401 for half a minute, and drops the status."""
    if "upload_id" in reply.url.query and (reply.status == 429 or reply.status >= 500):
        return  # gcsfs repeats one chunk, where `Backoff` would repeat the whole file.
    if reply.status >= 400 and reply.status not in _EXPECTED:
        message = reply.reason
        with suppress(ValueError, LookupError, TypeError):
            message = (await reply.json(content_type=None))["error"]["message"]
        reply.release()
        raise Refusal(reply.status, message)

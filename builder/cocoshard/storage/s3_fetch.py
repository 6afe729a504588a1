"""Getting many small objects from S3, each in one request whose reply carries its ETag.

botocore spends about 2 ms of processor time on a request, which caps a build at a few hundred
images a second. Letting it only sign, and sending the request here, takes a third of that.
"""

import asyncio
import os
import ssl
import weakref
from contextlib import suppress
from typing import Any

import aiohttp
import yarl
from s3fs.errors import translate_boto_error

from cocoshard.storage.faults import Refusal

# A server or a bucket policy that refuses signed URLs refuses them all.
_TRIES_BEFORE_GIVING_UP = 8


class Fetcher:
    """Its methods run on the file system's own event loop."""

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self._session: aiohttp.ClientSession | None = None
        encryption = {k: v for k, v in fs.s3_additional_kwargs.items() if "SSECustomer" in k}
        self._settings = {**fs.req_kw, **encryption}
        # Only botocore's own connections honour these.
        is_special = encryption or {"proxies", "client_cert"} & fs.config_kwargs.keys()
        self._tries_left: float = 0 if is_special else _TRIES_BEFORE_GIVING_UP

    async def get(self, bucket: str, key: str) -> tuple[bytes, str]:
        """Any trouble goes through botocore, which knows redirects and what each error means."""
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

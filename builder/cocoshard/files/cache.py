"""Downloads and tar files, made ready once and kept in the cache."""

import os
import posixpath
import shutil
import tarfile
import urllib.error
import urllib.parse
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from http.client import IncompleteRead

from cocoshard.base import limits
from cocoshard.base.errors import SourceError, StorageError
from cocoshard.base.progress import progress
from cocoshard.base.text import human_size
from cocoshard.base.values import digest
from cocoshard.files.tree import path_parts
from cocoshard.storage.faults import explained, retrying
from cocoshard.storage.store import Stat, Store

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("COCOSHARD_CACHE") or os.path.join(home, "cocoshard")


def download(url: str) -> str:
    """The local path of what a URL holds, fetched on first use only."""
    address = urllib.parse.urlsplit(url)
    name = (path_parts(urllib.parse.unquote(address.path)) or ["download"])[-1]
    # A query string often holds a token, which must stay out of messages.
    public = f"{address.scheme}://{address.netloc.rpartition('@')[2]}{address.path}"

    def fetch(partial: str) -> None:
        try:
            reply = urllib.request.urlopen(url, timeout=60)
        except urllib.error.HTTPError as error:
            if error.code >= 500 or error.code == 429:
                raise
            raise StorageError(
                f"Cannot download {public}: the server answered {error.code} {error.reason}. "
                "Check the URL."
            ) from None
        size = int(reply.headers.get("Content-Length") or 0)
        with reply, open(partial, "wb") as file, progress(name, size or None, "B") as advance:
            while block := reply.read(1 << 20):
                advance(file.write(block))
            if file.tell() < size:
                raise IncompleteRead(b"", size - file.tell())

    with explained("download", public):
        return _cached(digest(url), name, lambda partial: retrying(lambda: fetch(partial)))


def repack_tar(store: Store, name: str, stat: Stat) -> str:
    """The local path of a zip with a tar's files: a tar cannot be read out of order."""
    location = store.locate(name)

    def repack(partial: str) -> None:
        with (
            store.open(name) as file,
            tarfile.open(fileobj=file, mode="r|*") as tar,
            zipfile.ZipFile(partial, "w") as target,
            progress(name, unit="B") as advance,
        ):
            for member in tar:
                content = tar.extractfile(member) if member.isfile() else None
                if content is None:
                    continue
                is_text = posixpath.splitext(member.name)[1].lower() in (".json", ".jsonl", ".csv")
                limit = limits.JSON_BYTES if is_text else limits.IMAGE_BYTES
                if member.size > limit:
                    raise SourceError(
                        f"{location}/{member.name} unpacks to {human_size(member.size)}, past the "
                        f"limit of {limit >> 30} GiB for one file. Take it out of the archive."
                    )
                with target.open(member.name, "w", force_zip64=True) as copy:
                    shutil.copyfileobj(content, copy)
                advance(member.size)

    try:
        with explained("unpack", location):
            return _cached(digest([location, *stat]), f"{name}.zip", repack)
    except (tarfile.TarError, EOFError, zlib.error, UnicodeError) as error:
        raise SourceError(
            f"{location} is a damaged or cut-off archive ({error}). Download or pack it again."
        ) from error


def _cached(key: str, name: str, make: Callable[[str], None]) -> str:
    from filelock import FileLock

    folder = os.path.join(cache_folder(), key)
    path = os.path.join(folder, name)
    os.makedirs(folder, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not os.path.exists(path):
            make(f"{path}.partial")
            os.replace(f"{path}.partial", path)
    return path
